"""The memory that a piece of work adds to this process at its peak."""

import mmap
import threading
from collections.abc import Callable
from pathlib import Path

from graphopt.comparing.timing import no_collecting
from graphopt.runtime.memory import give_back

_INTERVAL = 0.0005


@no_collecting()
def peak_bytes(work: Callable[[], object]) -> int:
    """Sampled, since the system's own high-water mark belongs to the whole process and counts libraries' pages."""
    give_back()  # or memory that others freed would come unseen
    done, before = threading.Event(), _private_bytes()
    peak = before

    def watch() -> None:
        nonlocal peak
        while not done.wait(_INTERVAL):
            peak = max(peak, _private_bytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        kept = work()
        after = _private_bytes()
        del kept
    finally:
        done.set()
        watcher.join()
    return max(peak, after) - before


def _private_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE
