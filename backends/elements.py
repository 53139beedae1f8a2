"""One element of a node as an expression. Ops that are not stored fuse by calling one another here."""

import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from tvm import tirx

from graphopt.backends.script import (
    Expr,
    Variable,
    cast,
    divide,
    equal,
    integer,
    kind,
    least,
    let,
    loop,
    most,
    pure,
    real,
    select,
    when,
)
from graphopt.ir import Node, Shape, Size
from graphopt.ir.build import number
from graphopt.ir.ops import COMPARISONS, ELEMENTWISE
from graphopt.ir.sizes import compute, is_symbolic
from graphopt.ir.text import dtype_name

Index = Sequence[Expr]
Functions = Mapping[str, Callable[..., Expr]]

COMBINE: Functions = {  # those that every target spells alike
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "eq": equal,
    "ne": lambda x, y: ~equal(x, y),
    "neg": lambda x: x * -1,
    "abs": lambda x: most(x * -1, x),
    "expm1": lambda x: pure("expm1f", "float32", x),
    "log1p": lambda x: pure("log1pf", "float32", x),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "where": select,
    "cast": lambda x: x,
}
SIZE_FUNCTIONS = {"floordiv": operator.floordiv, "Mod": operator.mod, "Min": least, "Max": most}
_REDUCERS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_ROUNDINGS = ("floor", "ceil", "round", "trunc")


def activations(**basic: Callable[[Expr], Expr]) -> Functions:
    """All of them, from a target's `relu`, `gelu`, `tanh` and `sigmoid`."""
    relu, sigmoid = basic["relu"], basic["sigmoid"]
    return basic | {
        "gelu_tanh": lambda x: x * sigmoid(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi))),
        "gelu_quick": lambda x: x * sigmoid(x * 1.702),
        "silu": lambda x: x * sigmoid(x),
        "relu_squared": lambda x: relu(x) * relu(x),
    }


def literal(value: float, dtype: torch.dtype) -> Expr:
    return tirx.const(torch.tensor(value).to(dtype).item(), dtype_name(dtype))


def identity(reduction: Node) -> Expr:
    dtype = torch.uint8 if reduction.dtype == torch.bool else reduction.dtype
    if reduction.op in ("sum", "prod") or reduction.dtype == torch.bool:
        return literal(int(reduction.op in ("prod", "amin")), dtype)
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return literal(low if reduction.op == "amax" else high, dtype)


def beats(search: Node, value: Expr, best: Expr) -> Expr:
    """For an argmax or an argmin. NaN beats any number."""
    is_better = value > best if search.op == "argmax" else value < best
    return is_better | (~equal(value, value) & equal(best, best))


class Elements:
    """Every index that comes from data is clamped, and sets `faulty` if it had to be.

    A target gives `load`, and `functions`: one for each elementwise op, and `saturate`, which makes a float an int64.
    """

    functions: ClassVar[Functions]

    def __init__(self, memory: dict[Node, Any], sizes: Mapping[Size, Expr]) -> None:
        self.memory, self.sizes, self.faulty = memory, sizes, Variable(0)

    def load(self, memory: Any, index: Expr) -> Expr:
        """Reads any floating type as float32."""
        raise NotImplementedError

    def convert(self, x: Expr, dtype: torch.dtype) -> Expr:
        name = dtype_name(dtype)
        if isinstance(x, int | float):
            return literal(x, dtype)
        if name == "bool" and kind(x) != name:
            return ~equal(x, 0)
        return cast(self.functions["saturate"](x) if kind(x) == "float32" and name != "float32" else x, name)

    def combine(self, reduction: Node, total: Expr, term: Expr) -> Expr:
        return self.functions[_REDUCERS[reduction.op]](total, cast(term, kind(total)))

    def best(self, search: Node, term: Callable[[Expr], Expr]) -> Expr:
        """The first position of the largest or smallest term."""
        best, place = Variable(term(0)), Variable(0)
        for position in loop(1, self.size(search.args[0].shape[search.attrs["dim"]])):
            value = term(position)
            with when(beats(search, value, best.value)):
                best.value, place.value = value, position
        return place.value

    def size(self, size: Size) -> Expr:
        return compute(size, self.sizes, SIZE_FUNCTIONS)

    def flatten(self, shape: Shape, index: Index) -> Expr:
        flat = 0
        for size, position in zip(shape, index):
            flat = flat if size == 1 else flat * self.size(size) + position
        return flat

    def unflatten(self, shape: Shape, flat: Expr) -> list[Expr]:
        index: list[Expr] = []
        for axis, size in reversed(list(enumerate(shape))):
            if size == 1 or all(outer == 1 for outer in shape[:axis]):
                index.append(0 if size == 1 else flat)
            else:
                outer = let(divide(flat, self.size(size)))
                index.append(let(flat - outer * self.size(size)))
                flat = outer
        return index[::-1]

    def at(self, node: Node, index: Index) -> Expr:
        """`index` may have more axes than the node, and anything along those of size 1: it broadcasts."""
        index = [0 if size == 1 else position for size, position in zip(node.shape, index[len(index) - node.rank :])]
        stored = node.args[0] if node.op == "reshape" else node
        if stored in self.memory:
            value = self.load(self.memory[stored], self.flatten(node.shape, index))
            return let(self.convert(value, torch.bool) if node.dtype == torch.bool else value)
        return let(self.compute(node, index))

    def compute(self, node: Node, index: Index) -> Expr:
        return self._elementwise(node, index) if node.op in ELEMENTWISE else getattr(self, f"_{node.op}")(node, index)

    def _elementwise(self, node: Node, index: Index) -> Expr:
        first = node.operands[0].dtype if node.op in COMPARISONS else node.dtype
        common = {
            torch.bfloat16: torch.float32,
            torch.float16: torch.float32,
            torch.bool: torch.int8 if node.op in (*COMPARISONS, "minimum", "maximum") else first,
        }.get(first, first)
        args = [self.at(x, index) if isinstance(x, Node) else self.size(x) if is_symbolic(x) else x for x in node.args]
        args = [x if node.op == "where" and n == 0 else self.convert(x, common) for n, x in enumerate(args)]
        if node.op == "pow":
            return self._power(args[0], args[1], number(node.args[1]))
        if node.op in ("floor_divide", "remainder"):
            return self._divide(*args)[node.op == "remainder"]
        if node.op in _ROUNDINGS and kind(args[0]) != "float32":
            return args[0]
        return self.convert(self.functions[node.op](*args), node.dtype)

    def _power(self, x: Expr, y: Expr, exponent: Any) -> Expr:
        if exponent in (1, 2, 3, 4):
            return x if exponent == 1 else x * self._power(x, y, exponent - 1)
        if kind(x) != "float32":
            power = pure("pow", "float64", cast(x, "float64"), cast(y, "float64"))
            return cast(self.functions["saturate"](power), kind(x))
        if exponent in (0.5, -0.5, -1):
            return self.functions["sqrt" if exponent > 0 else "rsqrt"](x) if exponent != -1 else real(1.0) / x
        return self.functions["pow"](x, y)

    def _divide(self, x: Expr, y: Expr) -> tuple[Expr, Expr]:
        if kind(x) == "float32":
            rest = let(pure("fmodf", "float32", x, y))
            rest = let(select(rest * y < 0.0, rest + y, rest))
            return self.functions["round"]((x - rest) / y), rest
        self.faulty.value |= integer(equal(y, 0))
        traps = equal(integer(y), 0) | equal(integer(y), -1)  # the processor may stop the process on either
        whole = let(select(traps, integer(x) * -1, integer(x) // select(traps, 1, integer(y))))
        return cast(whole, kind(x)), cast(integer(x) - whole * integer(y), kind(x))

    def _checked(self, position: Expr, size: Size, wraps: bool = False) -> Expr:
        position = integer(position)
        position = let(select(position < 0, position + self.size(size), position) if wraps else position)
        safe = let(most(least(position, self.size(size) - 1), 0))
        self.faulty.value |= safe ^ position
        return safe

    def _constant(self, node: Node, index: Index) -> Expr:
        return literal(node.tensor.item(), node.dtype)

    def _arange(self, node: Node, index: Index) -> Expr:
        return integer(index[0])

    def _expand(self, node: Node, index: Index) -> Expr:
        return self.at(node.args[0], index)

    def _permute(self, node: Node, index: Index) -> Expr:
        x, order = node.args
        return self.at(x, [index[order.index(axis)] for axis in range(x.rank)])

    def _reshape(self, node: Node, index: Index) -> Expr:
        """Axes that both shapes begin or end with pass straight through."""
        x = node.args[0]
        mine, theirs = ([axis for axis, size in enumerate(y.shape) if size != 1] for y in (node, x))
        result: dict[int, Expr] = {}
        for end in (0, -1):
            while mine and theirs and node.shape[mine[end]] == x.shape[theirs[end]]:
                result[theirs.pop(end)] = index[mine.pop(end)]
        flat = let(self.flatten(tuple(node.shape[axis] for axis in mine), [index[axis] for axis in mine]))
        result.update(zip(theirs, self.unflatten(tuple(x.shape[axis] for axis in theirs), flat)))
        return self.at(x, [result.get(axis, 0) for axis in range(x.rank)])

    def _slice(self, node: Node, index: Index) -> Expr:
        dim = node.attrs["dim"]
        return self.at(node.args[0], _put(index, dim, index[dim] * node.attrs["step"] + self.size(node.attrs["start"])))

    def _cat(self, node: Node, index: Index) -> Expr:
        dim, start, value = node.attrs["dim"], 0, None
        for part in node.args[0]:
            position = let(integer(index[dim] - start))
            size, own = self.size(part.shape[dim]), Variable(literal(0, node.dtype))
            with contextlib.nullcontext() if isinstance(size, int) else when(size > 0):  # an empty part has no memory
                own.value = self.at(part, _put(index, dim, most(least(position, size - 1), 0)))
            value = own.value if value is None else select(position >= 0, own.value, value)
            start += size
        return value

    def _rotary(self, node: Node, index: Index) -> Expr:
        x, cos, sin = node.args
        half, is_first = x.shape[-1] // 2, let(integer(index[-1]) < x.shape[-1] // 2)
        partner = self.at(x, [*index[:-1], index[-1] + select(is_first, half, -half)])
        return self.at(x, index) * self.at(cos, index) + select(is_first, partner * -1.0, partner) * self.at(sin, index)

    def _windows(self, node: Node, index: Index) -> Expr:
        x, axes = node.args[0], len(node.attrs["kernel"])
        spacing = zip(node.attrs["stride"], node.attrs["dilation"], node.attrs["padding"])
        wanted = [
            let(integer(index[1 + n] * step + index[1 + axes + n] * gap - pad))
            for n, (step, gap, pad) in enumerate(spacing)
        ]
        inside = [let(most(least(position, self.size(size) - 1), 0)) for position, size in zip(wanted, x.shape[1:])]
        value = self.at(x, [index[0], *inside, index[-1]])
        return select(tirx.all(*map(equal, wanted, inside)), value, literal(node.attrs["fill"], node.dtype))

    def _embedding(self, node: Node, index: Index) -> Expr:
        table, ids = node.args
        return self.at(table, [self._checked(self.at(ids, index[:-1]), table.shape[0]), index[-1]])

    def _gather(self, node: Node, index: Index) -> Expr:
        x, dim, positions = node.args
        return self.at(x, _put(index, dim, self._checked(self.at(positions, index), x.shape[dim])))

    def _index(self, node: Node, index: Index) -> Expr:
        x, indices = node.args
        axes = [axis for axis, positions in enumerate(indices) if positions]
        rank = max(indices[axis].rank for axis in axes)
        first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0  # where NumPy's rules put the new axes
        own, others = index[first : first + rank], iter([*index[:first], *index[first + rank :]])
        found = {axis: self._checked(self.at(indices[axis], own), x.shape[axis], wraps=True) for axis in axes}
        return self.at(x, [found[axis] if axis in found else next(others) for axis in range(x.rank)])

    def _pack(self, node: Node, index: Index) -> Expr:
        x, places = node.args
        return self.at(x, [*(integer(self.at(places, [index[0], n])) for n in (0, 1)), index[1]])

    def _unpack(self, node: Node, index: Index) -> Expr:
        x, slots = node.args
        slot = let(integer(self.at(slots, index[:2])))
        if node.attrs["fill"] is None:
            return self.at(x, [slot, index[2]])
        return select(slot >= 0, self.at(x, [most(slot, 0), index[2]]), literal(node.attrs["fill"], node.dtype))

    def _dequantize_weight(self, node: Node, index: Index) -> Expr:
        codes, scale = node.args
        return cast(self.at(codes, index), "float32") * self.at(scale, index[:1])


def _put(index: Index, dim: int, position: Expr) -> list[Expr]:
    return [*index[:dim], position, *index[dim + 1 :]]
