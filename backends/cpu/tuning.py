"""Times each tile on each matmul's shape. All tiles give the same bits, so the choice changes only the speed."""

import json
import math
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

_SMALLEST = 2**15  # weights; a smaller matmul takes too little time to matter
_WIDEST = 768  # more columns only repeat the same work
_ROWS = (26, 110)  # a sentence, and a block of a batch
_ROUNDS = 15
_MARGIN = 0.98  # a tile must clearly beat the default, or noise would choose
_PAIRED_MARGIN = 0.92  # and pairing must be worth the bit that it costs


def fastest_tiles(isa: Isa, specs: Sequence[Matmul]) -> dict[str, Tile]:
    shapes = {spec.name: _bare(spec) for spec in specs if spec.depth * spec.width >= _SMALLEST and len(isa.tiles) > 1}
    return {name: _fastest(isa, shape) for name, shape in shapes.items()}


def _bare(spec: Matmul) -> Matmul:
    return Matmul(Matrix(spec.x.dtype, spec.depth), spec.depth, min(spec.width, _WIDEST), torch.float32, bits=spec.bits)


def pairing_pays(isa: Isa) -> bool:
    """It is judged once, on a typical shape. On a small one, noise could hide what it buys."""
    typical = Matmul(Matrix(torch.uint8, 768), 768, 768, torch.float32, bits=7)
    return bool(isa.paired_tiles) and _winner(isa, typical, isa.tiles + isa.paired_tiles).paired


def _fastest(isa: Isa, spec: Matmul) -> Tile:
    return _winner(isa, spec, isa.paired_tiles if spec.bits == 7 and pairing_pays(isa) else isa.tiles)


def _winner(isa: Isa, spec: Matmul, tiles: Sequence[Tile]) -> Tile:
    def race() -> bytes:
        costs = {tile: cost / _PAIRED_MARGIN**tile.paired for tile, cost in time_tiles(isa, spec, tiles).items()}
        costs[tiles[0]] *= _MARGIN
        return json.dumps(min(costs, key=costs.__getitem__)).encode()

    return Tile(*json.loads(cache.cached(f"tile {processor.model_name()} {isa.name} {spec} {tiles}", race)))


def time_tiles(isa: Isa, spec: Matmul, tiles: Sequence[Tile]) -> dict[Tile, float]:
    """Seconds for a row. Tiles take turns, and each keeps its best time, so a busy machine misleads little."""
    rows, constants = symbol("rows"), Constants()
    weight = build.constant(torch.ones(spec.width, spec.depth, dtype=torch.int8 if spec.quantized else torch.float32))
    shapes = [
        (max(_ROWS), spec.depth),
        (3, spec.width),
        *[(max(_ROWS), 2)] * spec.quantized,
        *[(spec.width,)] * (spec.bits == 7),
    ]
    x, *others = (Read(build.constant(torch.ones(shape))) for shape in shapes)
    others += [Read(build.constant(torch.ones(spec.width, dtype=torch.uint8)))] * (spec.bits == 7)
    y = build.placeholder("y", (rows, spec.width), torch.float32)
    step = Step(spec, [x, Read(weight, layout="panels"), *others], [y], rows, 0)
    program = plan(Lowered((), [step], (y,), {y: y.dtype}, {}), constants)
    weights = Weights.for_program(program, constants.arrays())
    libraries = {tile: open_library(build_library(isa, {spec.name: spec}, {spec.name: tile})) for tile in tiles}
    engines = {tile: Engine(program, library, weights, threads=1) for tile, library in libraries.items()}
    best = {(tile, count): math.inf for count in _ROWS for tile in tiles}
    for tile, count in list(best) * _ROUNDS:
        start = time.perf_counter()
        engines[tile].run({}, {"rows": count})
        best[tile, count] = min(best[tile, count], time.perf_counter() - start)
    return {tile: sum(best[tile, count] / count for count in _ROWS) / len(_ROWS) for tile in tiles}
