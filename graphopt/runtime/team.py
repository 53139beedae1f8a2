"""The helper threads of one model. They wait in native code, and inherit the process's CPU affinity."""

import ctypes
import os
import threading
import weakref

import numpy as np

from graphopt.runtime.memory import address, allocate
from graphopt.runtime.tables import SEMAPHORE, STOP, TEAM_CELLS

_libc = ctypes.CDLL(None)


class Team:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        cells = allocate(8 * TEAM_CELLS).view(np.int64)
        self.address, self.process, self.lock = address(cells), os.getpid(), threading.Lock()
        _libc.sem_init(_semaphore(cells), 0, 0)
        weakref.finalize(self, _dismiss, cells, threads)
        for number in range(1, threads):
            threading.Thread(target=_help, args=(library, cells, number), name="graphopt", daemon=True).start()


class Teams:
    """One model's team in each process, since threads do not survive a fork."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library, self.threads = library, threads
        self._team: Team | None = None

    def own(self) -> Team:
        if self._team is None or self._team.process != os.getpid():
            self._team = Team(self._library, self.threads)
        return self._team


def _semaphore(cells: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(address(cells[SEMAPHORE:]))


def _help(library: ctypes.CDLL, cells: np.ndarray, number: int) -> None:
    library.graphopt_help(ctypes.c_int64(address(cells)), ctypes.c_int64(number))


def _dismiss(cells: np.ndarray, threads: int) -> None:
    cells[STOP] = 1
    for _ in range(threads):
        _libc.sem_post(_semaphore(cells))
