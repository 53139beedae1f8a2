"""What this machine can run, asked of the processor itself so that an emulator or a hypervisor is believed."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import sys
from pathlib import Path

from graphopt.errors import OptionError, UnsupportedError

_FAMILIES = {  # the best first
    "x86_64": ("avx512-bf16", "avx512-vnni", "avx-vnni", "avx2", "x86-64"),
    "aarch64": ("arm-dot", "aarch64"),
}
_EAX, _EBX, _ECX = range(3)
_AT_HWCAP, _ARM_DOT = 16, 20


def family() -> tuple[str, ...]:
    """The instruction sets that a folder built here holds. Every machine of the kind runs the last."""
    if sys.platform != "linux" or platform.machine() not in _FAMILIES:
        raise UnsupportedError(f"graphopt runs on Linux on x86-64 and 64-bit Arm, not on {platform.platform()}")
    return _FAMILIES[platform.machine()]


def runnable(baseline: ctypes.CDLL) -> list[str]:
    """`baseline` is any library built for the family's last instruction set."""
    if platform.machine() == "aarch64":
        return list(family()[0 if ctypes.CDLL(None).getauxval(_AT_HWCAP) >> _ARM_DOT & 1 else 1 :])

    def cpuid(leaf: int, subleaf: int, register: int, instruction: str = "cpuid") -> int:
        registers = (ctypes.c_int64 * 4)()
        baseline[f"graphopt_{instruction}"](ctypes.c_int64(leaf), ctypes.c_int64(subleaf), registers)
        return registers[register]

    def has(value: int, *bits: int) -> bool:
        return all(value >> bit & 1 for bit in bits)

    # FMA, MOVBE, POPCNT, OSXSAVE, AVX and F16C; BMI1, AVX2 and BMI2; LZCNT; and the system saves the wide registers.
    avx2 = cpuid(0, 0, _EAX) >= 7 and has(cpuid(1, 0, _ECX), 12, 22, 23, 27, 28, 29) and has(cpuid(7, 0, _EBX), 3, 5, 8)
    avx2 = avx2 and has(cpuid(0x80000001, 0, _ECX), 5) and has(cpuid(0, 0, _EAX, "xgetbv"), 1, 2)
    # AVX-512 F, DQ, CD, BW and VL; VNNI.
    avx512 = avx2 and has(cpuid(7, 0, _EBX), 16, 17, 28, 30, 31) and has(cpuid(7, 0, _ECX), 11)
    avx512 = avx512 and has(cpuid(0, 0, _EAX, "xgetbv"), 5, 6, 7)
    newer = cpuid(7, 1, _EAX) if avx2 and cpuid(7, 0, _EAX) >= 1 else 0
    found = (avx512 and has(newer, 5), avx512, has(newer, 4), avx2, True)
    return [name for name, is_there in zip(family(), found) if is_there]


def best(baseline: ctypes.CDLL) -> str:
    names = runnable(baseline)
    if (chosen := os.environ.get("GRAPHOPT_ISA") or names[0]) not in names:
        raise OptionError(f"GRAPHOPT_ISA is {chosen!r}, but this processor runs {', '.join(names)}")
    return chosen


@functools.cache
def model_name() -> str:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    numbers = [
        f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields
    ]
    return f"{fields.get('model name', platform.machine())} ({', '.join(numbers)})"


def usable_cores() -> int:
    """The cores that this process may run on, less what a container's quota takes away."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
