"""The most that one core can multiply: a loop of nothing but dot products, on operands in the first-level cache."""

import ctypes
import functools
import itertools
import timeit

from graphopt.backends import cache
from graphopt.backends.cpu.isa import ISAS, Isa, float_dot
from graphopt.backends.cpu.library import compile_module, link, object_file
from graphopt.backends.cpu.script import Pointer, bits, function
from graphopt.backends.script import Expr, Variable, let, loop
from graphopt.runtime.engine import open_library
from graphopt.runtime.memory import address, allocate

_ROWS, _COLUMNS = 4, 3  # enough sums to hide an instruction's latency, and few enough for 16 registers
_STEPS, _TRIES = 100_000, 20
_PLACES = 16  # that operands are read from in turn, so that the compiler cannot multiply just once


@functools.cache
def multiplications_per_second(instruction_set: str, dtype: str) -> float:
    isa, element_bytes = ISAS[instruction_set], 1 if dtype == "int8" else 4

    def build() -> bytes:
        body = functools.partial(_dots, isa, element_bytes)
        return link([object_file(compile_module(isa, [function("dots", 2, body)]))])

    library = open_library(cache.cached(f"{isa.target} dots {element_bytes} {_ROWS} {_COLUMNS} {_PLACES}", build))
    dots = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(("dots", library))
    memory = allocate(4 * isa.lanes * (_PLACES + _ROWS * _COLUMNS))
    seconds = min(timeit.repeat(lambda: dots(address(memory), _STEPS), number=1, repeat=_TRIES))
    return _STEPS * _ROWS * _COLUMNS * isa.lanes * (4 // element_bytes) / seconds


def _dots(isa: Isa, element_bytes: int, memory: Expr, steps: Expr) -> None:
    dot, dtype = (isa.int8_dot, "int32") if element_bytes == 1 else (float_dot, "float32")
    words = Pointer.at(memory, "int32")

    def vector(number: Expr) -> Expr:
        return let(words.load(number * isa.lanes, isa.lanes))

    sums = [Variable(bits(vector(number), dtype)) for number in range(_ROWS * _COLUMNS)]
    for step in loop(steps):
        operands = [vector((step & (_PLACES - 1)) + number) for number in range(_ROWS + _COLUMNS)]
        for total, (a, b) in zip(sums, itertools.product(operands[:_ROWS], operands[_ROWS:])):
            total.value = dot(total.value, a, b)
    for number, total in enumerate(sums):
        words[number * isa.lanes] = bits(total.value, "int32")
