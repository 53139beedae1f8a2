"""Times each tile on each matmul's shape. All tiles give the same bits, so the choice changes only the speed."""

import json
import time
from collections.abc import Sequence

import torch

from graphopt.backends import cache
from graphopt.backends.cpu.isa import Isa, Tile
from graphopt.backends.cpu.library import build_library
from graphopt.backends.lowering import Lowered
from graphopt.backends.plan import plan
from graphopt.backends.steps import Matmul, Matrix, Read, Step
from graphopt.ir import build
from graphopt.ir.serial import Constants
from graphopt.ir.sizes import symbol
from graphopt.runtime import processor
from graphopt.runtime.engine import Engine, open_library
from graphopt.runtime.weights import Weights

_SMALLEST = 2**16  # weights; a smaller matmul takes too little time to matter
_WIDEST = 3072  # more columns only repeat the same work
_ROWS = (26, 110)  # a sentence, and a block of a batch
_ROUNDS = 9
_MARGIN = 0.98  # a tile must clearly beat the default, or noise would choose


def fastest_tiles(isa: Isa, specs: Sequence[Matmul]) -> dict[str, Tile]:
    shapes = {spec.name: _bare(spec) for spec in specs if spec.depth * spec.width >= _SMALLEST and len(isa.tiles) > 1}
    keys = {shape: f"tile {processor.model_name()} {isa.name} {shape}" for shape in shapes.values()}
    winners = {shape: Tile(*json.loads(found)) for shape, key in keys.items() if (found := cache.read(key))}
    if untimed := {shape.name: shape for shape in keys if shape not in winners}:
        libraries = {tile: build_library(isa, untimed, dict.fromkeys(untimed, tile)) for tile in isa.tiles}
        for shape in untimed.values():
            winners[shape] = _race(shape, libraries)
            cache.write(keys[shape], json.dumps(winners[shape]).encode())
    return {name: winners[shape] for name, shape in shapes.items()}


def _bare(spec: Matmul) -> Matmul:
    return Matmul(Matrix(spec.x.dtype, spec.depth), spec.depth, min(spec.width, _WIDEST), torch.float32)


def _race(spec: Matmul, libraries: dict[Tile, bytes]) -> Tile:
    rows, constants = symbol("rows"), Constants()
    weight = torch.ones(spec.width, spec.depth, dtype=torch.int8 if spec.quantized else torch.float32)
    shapes = [(max(_ROWS), spec.depth + 4), (3, spec.width), (max(_ROWS), 2)]
    x, *others = (build.constant(torch.ones(shape)) for shape in shapes[: 2 + spec.quantized])
    y = build.linear(build.placeholder("x", (rows, spec.depth), torch.float32), build.constant(weight), None)
    step = Step(spec, [Read(x), Read(y.args[1], layout="panels"), *map(Read, others)], [y], rows, 0)
    program = plan(Lowered((), [step], (y,), {y: y.dtype}, {}), constants)
    weights = Weights.for_program(program, constants.arrays())
    engines = {tile: Engine(program, open_library(library), weights, threads=1) for tile, library in libraries.items()}
    best = {(tile, count): float("inf") for count in _ROWS for tile in engines}
    for tile, count in list(best) * _ROUNDS:
        start = time.perf_counter()
        engines[tile].run({}, {"rows": count})
        best[tile, count] = min(best[tile, count], time.perf_counter() - start)
    default = next(iter(engines))
    return min(
        engines,
        key=lambda tile: sum(best[tile, count] / count for count in _ROWS) * (_MARGIN if tile == default else 1),
    )
