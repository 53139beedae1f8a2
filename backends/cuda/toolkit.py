"""NVIDIA's compiler, and the architectures that it builds for."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from graphopt.errors import BuildError, OptionError, UnsupportedError

OLDEST = 80
_OLDEST_RELEASE = (12, 3)  # the first whose graphs let kernels overlap


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # each kernel's registers and spills, and any warning


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    release: str
    capability: int  # 90 for sm_90

    @classmethod
    def for_architecture(cls, architecture: str) -> Toolkit:
        found = re.fullmatch(r"sm_(\d{2,3})a?", architecture)
        if not found or int(found[1]) < OLDEST:
            raise OptionError(f"a GPU's architecture is sm_{OLDEST} or later, as in 'cuda:sm_90', not {architecture!r}")
        nvcc = _find_nvcc()
        release, known = _ask(nvcc)
        if (name := f"sm_{found[1]}") not in known:
            offered = ", ".join(name for name in known if int(name[3:]) >= OLDEST)
            raise OptionError(
                f"nvcc {release} does not build for {name}; choose one of {offered}, or install a newer one"
            )
        return cls(nvcc, release, int(found[1]))

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def overlaps(self) -> bool:
        """Whether a kernel may start before the one before it ends."""
        return self.capability >= 90

    @property
    def machine(self) -> str:
        """Only Hopper's own instruction set has wgmma."""
        return self.architecture + "a" * self.is_hopper

    def compile(self, source: str) -> Compiled:
        target = f"-gencode=arch={self.machine.replace('sm', 'compute')},code={self.machine}"
        options = ["-cubin", target, "-std=c++17", "--fmad=false", "-Xptxas=-v", "-diag-suppress=177,186,550,1046"]
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "kernels.cu").write_text(source)
                log = _run([self.nvcc, *options, "kernels.cu"], folder)
                return Compiled(Path(folder, "kernels.cubin").read_bytes(), log)
        except OSError as error:
            raise BuildError(f"the kernels could not be compiled: {error}") from error


def _find_nvcc() -> str:
    homes = [os.environ["CUDA_HOME"]] if os.environ.get("CUDA_HOME") else []
    found = [shutil.which(f"{home}/bin/nvcc") for home in homes] or [
        shutil.which("nvcc"),
        shutil.which("/usr/local/cuda/bin/nvcc"),
    ]
    if not (nvcc := next(filter(None, found), None)):
        where = f"in CUDA_HOME, which is {homes[0]}" if homes else "on PATH"
        raise UnsupportedError(
            f"building for CUDA needs nvcc, which is not {where}; install the CUDA toolkit, or set CUDA_HOME to it"
        )
    return nvcc


@functools.cache
def _ask(nvcc: str) -> tuple[str, list[str]]:
    """Its release, and the architectures that it knows."""
    found = re.search(r"V((\d+)\.(\d+)[.\d]*)", _run([nvcc, "--version"]))
    if not found or (int(found[2]), int(found[3])) < _OLDEST_RELEASE:
        raise UnsupportedError(
            f"{nvcc} is older than CUDA {'.'.join(map(str, _OLDEST_RELEASE))}; install a newer toolkit"
        )
    return found[1], re.findall(r"sm_\d+\b", _run([nvcc, "--list-gpu-code"]))


def _run(command: list[str], folder: str | None = None) -> str:
    result = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise BuildError(
            f"nvcc failed; check that it and the C++ compiler that it needs work:\n{result.stdout[-2000:]}"
        )
    return result.stdout
