"""All that the kernels know of a processor. Every integer dot product is exact, so quality is the same on each."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from graphopt.backends.cpu.script import bits, intrinsic, like, shuffle
from graphopt.backends.script import Expr, cast, lanes, let, pure

Dot = Callable[[Expr, Expr, Expr], Expr]  # (sums, a, b), where each 32-bit lane of a and b holds 4, 2 or 1 numbers


class Tile(NamedTuple):
    rows: int
    panels: int  # of 16 columns
    steps: int = 1024  # of 4 bytes along the depth, before the next rows take their turn
    paired: bool = False  # for 7 bits: see `pairing`


@dataclass(frozen=True)
class Isa:
    name: str
    target: dict[str, Any] = field(hash=False)
    lanes: int  # of 32 bits
    int8_dot: Dot
    signed_codes: bool  # 8-bit activations are stored less 128
    tiles: tuple[Tile, ...]  # the first is used where none was timed
    attention_tile: Tile
    has_bfloat16: bool = False
    paired_tiles: tuple[Tile, ...] = ()
    has_chains: bool = False  # 7-bit products are added in 16 bits: see `chains`

    @property
    def imports(self) -> str:
        return _BFLOAT16 * self.has_bfloat16 + _ADD_SHORTS * self.has_chains

    def code_offset(self, bits: int) -> int:
        return 128 if self.signed_codes and bits == 8 else 0

    def to_bfloat16(self, x: Expr) -> Expr:
        """As uint16, since TVM would widen a bfloat16."""
        if self.has_bfloat16 and lanes(x) % 16 == 0:
            x = let(x)
            parts = [shuffle([x], range(start, start + 16)) for start in range(0, lanes(x), 16)]
            return shuffle([pure("round_bfloat16", "uint16x16", part) for part in parts], range(lanes(x)))
        word = let(bits(x, "uint32"))
        return cast((word + 0x7FFF + ((word >> 16) & 1)) >> 16, "uint16")


def float_dot(sums: Expr, a: Expr, b: Expr) -> Expr:
    return intrinsic("fmuladd", str(sums.ty.dtype), bits(a, "float32"), bits(b, "float32"), sums)


def bfloat16_dot(sums: Expr, a: Expr, b: Expr) -> Expr:
    return pure("dot_bfloat16", "float32x16", sums, bits(b, "int32"), bits(a, "int32"))


_BFLOAT16 = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)
define linkonce_odr <16 x float> @dot_bfloat16(<16 x float> %c, <16 x i32> %a, <16 x i32> %b) alwaysinline {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %c, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}
define linkonce_odr <16 x i16> @round_bfloat16(<16 x float> %x) alwaysinline {
  %y = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %x)
  %r = bitcast <16 x bfloat> %y to <16 x i16>
  ret <16 x i16> %r
}"""


def _vnni_dot(sums: Expr, a: Expr, b: Expr) -> Expr:
    name = f"x86.avx512.vpdpbusd.{32 * lanes(sums)}"
    return intrinsic(name, str(sums.ty.dtype), sums, bits(a, "uint8"), bits(b, "int8"))


def _avx2_dot(sums: Expr, a: Expr, b: Expr) -> Expr:
    """With a's sign moved to b, a pair of products is at most 2 * 128 * 127, so the 16-bit sum never saturates."""
    a, b = bits(a, "int8"), bits(b, "int8")
    return sums + widened(short_dot(*(intrinsic("x86.avx2.psign.b", "int8x32", x, a) for x in (a, b))))


def short_dot(a: Expr, b: Expr) -> Expr:
    """On AVX2: each 16-bit lane gets the sum of two products."""
    return intrinsic("x86.avx2.pmadd.ub.sw", "int16x16", bits(a, "int8"), bits(b, "int8"))


def add_shorts(a: Expr, b: Expr) -> Expr:
    """As written. LLVM would turn a chain of plain additions into a tree, and run out of registers."""
    return pure("add_shorts", "int16x16", a, b)


_ADD_SHORTS = """
define linkonce_odr <16 x i16> @add_shorts(<16 x i16> %a, <16 x i16> %b) alwaysinline {
  %r = call <16 x i16> asm "vpaddw $2, $1, $0", "=x,x,x"(<16 x i16> %a, <16 x i16> %b) nounwind memory(none)
  ret <16 x i16> %r
}"""


def widened(shorts: Expr) -> Expr:
    return intrinsic("x86.avx2.pmadd.wd", "int32x8", shorts, like(shorts, 1))


def _arm_dot(sums: Expr, a: Expr, b: Expr) -> Expr:
    return intrinsic("aarch64.neon.sdot", "int32x4", sums, bits(b, "int8"), bits(a, "int8"))


def _portable_dot(sums: Expr, a: Expr, b: Expr) -> Expr:
    """Even and odd bytes are multiplied as 16-bit numbers. Two signed products fit in one."""
    a, b = let(bits(a, "int16")), let(bits(b, "int16"))
    byte = like(a, 8)
    pairs = let(bits((a << byte >> byte) * (b << byte >> byte) + (a >> byte) * (b >> byte), "int32"))
    return sums + ((pairs << 16) >> 16) + (pairs >> 16)


def _x86(cpu: str, *features: str) -> dict[str, Any]:
    return {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu, "mattr": list(features)}


def _arm(*features: str) -> dict[str, Any]:
    return {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "generic", "mattr": ["+neon", *features]}


_WIDE = ("+avx512vnni", "-prefer-256-bit")
_WIDE_TILES = Tile(6, 4), Tile(8, 3), Tile(6, 4, 96)
_PAIRED_TILES = Tile(10, 2, paired=True), Tile(8, 2, paired=True), Tile(6, 3, paired=True)
_AVX512 = Isa(
    "avx512-vnni", _x86("x86-64-v4", *_WIDE), 16, _vnni_dot, False, _WIDE_TILES, Tile(8, 2), paired_tiles=_PAIRED_TILES
)
_PORTABLE = Isa("x86-64", _x86("x86-64"), 4, _portable_dot, True, (Tile(2, 1),), Tile(2, 1))

ISAS = {
    isa.name: isa
    for isa in (
        replace(_AVX512, name="avx512-bf16", target=_x86("x86-64-v4", "+avx512bf16", *_WIDE), has_bfloat16=True),
        _AVX512,
        Isa("avx-vnni", _x86("x86-64-v3", "+avxvnni"), 8, _vnni_dot, False, (Tile(6, 1), Tile(6, 1, 256)), Tile(4, 1)),
        Isa(
            "avx2",
            _x86("x86-64-v3"),
            8,
            _avx2_dot,
            True,
            (Tile(5, 1), Tile(4, 1), Tile(6, 1)),
            Tile(4, 1),
            has_chains=True,
        ),
        _PORTABLE,
        Isa("arm-dot", _arm("+dotprod"), 4, _arm_dot, True, (Tile(5, 1), Tile(6, 1), Tile(4, 1)), Tile(4, 1)),
        replace(_PORTABLE, name="aarch64", target=_arm(), tiles=(Tile(4, 1),), attention_tile=Tile(4, 1)),
    )
}
