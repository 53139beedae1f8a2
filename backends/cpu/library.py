"""Compiles kernels with TVM and links them into a shared library that needs nothing but the C library."""

import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import Any

import tvm

from graphopt.backends import cache
from graphopt.backends.cpu.attention import AttentionKernel
from graphopt.backends.cpu.attention_blocks import BlockAttentionKernel
from graphopt.backends.cpu.attention_cache import CachedAttentionKernel
from graphopt.backends.cpu.attention_keys import BlockAttention, KeyBlocks, KeyBlocksKernel
from graphopt.backends.cpu.attention_relative import RelativeAttentionKernel
from graphopt.backends.cpu.call import Call, kernel
from graphopt.backends.cpu.driver import driver_functions
from graphopt.backends.cpu.isa import Isa, Tile
from graphopt.backends.cpu.layout import emit_layout, emit_routes
from graphopt.backends.cpu.matmul import MatmulKernel, products_used
from graphopt.backends.cpu.matmul_sparse import SparseMatmulKernel
from graphopt.backends.cpu.rows import RowsKernel
from graphopt.backends.script import Function
from graphopt.backends.steps import Attention, CachedAttention, Kernel, Matmul, RelativeAttention, Routes, Rows
from graphopt.errors import BuildError


def build_library(isa: Isa, kernels: Mapping[str, Kernel], tiles: Mapping[str, Tile]) -> bytes:
    """`tiles` holds the timed choices, by kernel name."""
    sources: dict[str, Callable[[], list[Function]]] = {"driver": functools.partial(driver_functions, isa)}
    for name, spec in kernels.items():
        tile = tiles.get(name, isa.tiles[0])
        sources[f"{name} {tile}"] = functools.partial(kernel_functions, isa, spec, tile)
        for product in products_used(spec, tile) if isinstance(spec, Matmul) and not spec.sparse else ():
            sources[product.name] = functools.partial(product.functions, isa)

    def compiled(key: str) -> bytes:
        return cache.cached(f"{isa.target} {key}", lambda: object_file(compile_module(isa, sources[key]())))

    def linked() -> bytes:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # LLVM runs without the interpreter's lock
            return link(list(pool.map(compiled, sorted(sources))))

    return cache.cached(f"{isa.target} library {sorted(sources)}", linked)


def kernel_functions(isa: Isa, spec: Kernel, tile: Tile) -> list[Function]:
    def body(run: Call) -> None:
        match spec:
            case Matmul(sparse=True):
                SparseMatmulKernel(spec, run).emit()
            case Matmul():
                MatmulKernel(spec, tile, run).emit()
            case KeyBlocks():
                KeyBlocksKernel(spec, run).emit()
            case BlockAttention():
                BlockAttentionKernel(spec, run).emit()
            case RelativeAttention():
                RelativeAttentionKernel(spec, run).emit()
            case Attention():
                AttentionKernel(spec, run).emit()
            case CachedAttention():
                CachedAttentionKernel(spec, run).emit()
            case Rows():
                RowsKernel(spec, run).emit()
            case Routes():
                emit_routes(spec, run)
            case _:
                emit_layout(run)

    return kernel(spec.name, isa, body)


def compile_module(isa: Isa, functions: list[Function]) -> Any:
    """The functions are already loops over flat memory, so of TVM's pipeline only the last stage applies."""
    target = tvm.target.Target(isa.target)
    module = tvm.IRModule({str(f.attrs["global_symbol"]): f.with_attr("target", target) for f in functions})
    return tvm.get_global_func("target.build.llvm")(tvm.tirx.transform.LowerIntrin()(module), target)


def object_file(module: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        module.write_to_file(path := f"{folder}/kernel.o")
        return Path(path).read_bytes()


def link(objects: list[bytes]) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as folder:
            names = [f"{number}.o" for number in range(len(objects))]
            for name, content in zip(names, objects):
                Path(folder, name).write_bytes(content)
            options = ["-shared", "-Bsymbolic", "--strip-debug", "-z", "noexecstack", "-o", "kernels.so"]
            subprocess.run(
                [str(files("ziglang") / "zig"), "ld.lld", *options, *names],
                cwd=folder,
                check=True,
                capture_output=True,
                text=True,
            )
            return Path(folder, "kernels.so").read_bytes()
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the kernels could not be linked: {getattr(error, 'stderr', None) or error}") from error
