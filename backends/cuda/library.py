"""Builds every variant of every kernel: TVM writes CUDA C, and nvcc compiles it."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import tvm

from graphopt.backends import cache
from graphopt.backends.cuda.attention import AttentionKernel
from graphopt.backends.cuda.attention_cache import CachedAttentionKernel
from graphopt.backends.cuda.hopper import GroupMatmul
from graphopt.backends.cuda.launch import Launch, kernel
from graphopt.backends.cuda.layout import LayoutKernel, RoutesKernel, emit_begin
from graphopt.backends.cuda.matmul import WarpMatmul
from graphopt.backends.cuda.norm import NormKernel
from graphopt.backends.cuda.specs import (
    AttentionTile,
    Begin,
    CudaAttention,
    CudaMatmul,
    GroupTile,
    NormTile,
    Tile,
    WarpTile,
    tiles,
)
from graphopt.backends.cuda.tail import TailKernel
from graphopt.backends.cuda.toolkit import Toolkit
from graphopt.backends.steps import CachedAttention, Kernel, Routes, Rows
from graphopt.errors import BuildError
from graphopt.runtime.cuda.driver import Module

_FEWEST = 4  # variants that are worth starting a compiler for


class Library(NamedTuple):
    modules: list[Module]
    variants: dict[str, list[dict[str, Any]]]  # by kernel: how to launch each


class Use(NamedTuple):
    """A kernel, and which of its operands are inputs or outputs. The others' addresses cost it no load or register."""

    spec: Kernel
    indirect: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return "_".join([self.spec.name, *map(str, self.indirect)])


def build_library(toolkit: Toolkit, uses: Iterable[Use]) -> Library:
    named = {use.name: use for use in uses}
    wanted = [(use, tile) for _, use in sorted(named.items()) for tile in tiles(use.spec, toolkit.is_hopper)]
    count = max(min(len(os.sched_getaffinity(0)), len(wanted) // _FEWEST), 1)
    batches = [wanted[start::count] for start in range(count)]
    with ThreadPoolExecutor(count) as pool:
        built = list(pool.map(lambda batch: _module(toolkit, batch), batches))
    described = {
        variant["function"]: {**variant, "module": number}
        for number, (_, facts) in enumerate(built)
        for variant in facts["variants"]
    }
    variants: dict[str, list[dict[str, Any]]] = {name: [] for name in named}
    for use, tile in wanted:
        variants[use.name].append(described[_name(use, tile)])
    return Library([Module(cubin, facts["source"]) for cubin, facts in built], variants)


def _name(use: Use, tile: Tile) -> str:
    return use.name if tile is None else f"{use.name}_{type(tile).__name__}_{'_'.join(str(int(x)) for x in tile)}"


def _module(toolkit: Toolkit, batch: Sequence[tuple[Use, Tile]]) -> tuple[bytes, dict[str, Any]]:
    def build() -> bytes:
        source, variants = write_source(toolkit, batch)
        cubin, log = toolkit.compile(source)
        _check_registers(variants, log)
        return json.dumps({"source": source, "variants": variants}).encode() + b"\0" + cubin

    key = f"nvcc {toolkit.release} {toolkit.machine} {[_name(*variant) for variant in batch]}"
    facts, _, cubin = cache.cached(key, build).partition(b"\0")
    return cubin, json.loads(facts)


def write_source(toolkit: Toolkit, batch: Sequence[tuple[Use, Tile]]) -> tuple[str, list[dict[str, Any]]]:
    """The functions are already threads on flat memory, so of TVM's pipeline only the last stage applies."""
    target = tvm.target.Target({"kind": "cuda", "arch": toolkit.machine})
    built = [kernel(_name(x, tile), toolkit.overlaps, x.indirect, partial(_emit, x.spec, tile)) for x, tile in batch]
    module = tvm.IRModule({facts["function"]: function.with_attr("target", target) for function, facts in built})
    code = tvm.get_global_func("target.build.cuda")(tvm.tirx.transform.LowerIntrin()(module), target)
    return code.inspect_source().replace("alignas(64) ", ""), [facts for _, facts in built]


def _emit(spec: Kernel, tile: Tile, launch: Launch) -> None:
    match spec, tile:
        case CudaMatmul() as spec, WarpTile() as tile:
            WarpMatmul(spec, tile, launch).emit()
        case CudaMatmul() as spec, GroupTile() as tile:
            GroupMatmul(spec, tile, launch).emit()
        case CudaAttention() as spec, AttentionTile() as tile:
            AttentionKernel(spec, tile, launch).emit()
        case Rows() as spec, NormTile() as tile:
            NormKernel(spec, tile, launch).emit()
        case Rows() as spec, _:
            TailKernel(spec, launch).emit()
        case CachedAttention() as spec, _:
            CachedAttentionKernel(spec, launch).emit()
        case Begin() as spec, _:
            emit_begin(spec, launch)
        case Routes() as spec, _:
            RoutesKernel(spec, launch).emit()
        case _:
            LayoutKernel(launch).emit()


def _check_registers(variants: Iterable[dict[str, Any]], log: str) -> None:
    """Warps that trade registers would wait for ever if the block began with fewer than they share out."""
    used = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL))
    for variant in variants:
        if int(used[variant["function"]]) < variant.get("registers", 0):
            raise BuildError(f"this nvcc gives {variant['function']} too few registers; use another release of CUDA")
