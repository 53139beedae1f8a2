"""Everything that a search measures, with the time that it took. A search that reads it back makes the same choices."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from graphopt.drafts import draft_of
from graphopt.errors import FolderError
from graphopt.ir import Graph
from graphopt.ir.serial import Constants, from_json, to_json
from graphopt.runtime.weights_file import read_tensors, write_tensors

FILE = "journal.jsonl"
_FATAL = 2  # a task that was under way at so many deaths of the process is taken for their cause


class Journal:
    """`clock` adds up the recorded times, and is the only time that a choice may depend on."""

    def __init__(self, folder: Path, subject: str, started: float) -> None:
        self.folder, self.clock, self._last = folder, 0.0, started
        self._done, self._begun = dict[str, tuple[Any, float]](), Counter[str]()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not (path := folder / FILE).exists() and any(folder.iterdir()):
                raise FolderError(f"{folder} holds other files; give the search an empty folder for its checkpoint")
            whole = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""  # a kill may cut the last line
            entries = [*map(json.loads, whole.splitlines())]
            if entries[:1] not in ([], [subject]):
                raise FolderError(f"{folder} is the checkpoint of a search with another model, samples or options")
            path.touch()
            os.truncate(path, len(whole) + bool(whole))
        except (OSError, ValueError) as error:
            raise FolderError(f"cannot use {folder} as a checkpoint: {error}") from error
        for key, *outcome in entries[1:]:
            self._begun[key] += 1
            self._done |= {key: (outcome[0], outcome[1])} if outcome else {}
        if not entries:
            self._write(subject)

    def _write(self, entry: Any) -> None:
        with open(self.folder / FILE, "a") as file:
            file.write(json.dumps(entry) + "\n")

    def recall(self, key: Any, work: Callable[[], Any]) -> Any:
        return self.recall_all([key], lambda keys: (work() for _ in keys))[0]

    def recall_all(self, keys: Sequence[Any], work: Callable[[list[Any]], Iterable[Any]]) -> list[Any]:
        """Results are JSON, and None for a task that keeps killing the process. `work` yields those of the new keys."""
        names = [*map(json.dumps, keys)]
        self._done |= {name: (None, 0.0) for name in names if name not in self._done and self._begun[name] >= _FATAL}
        results = iter(work([key for key, name in zip(keys, names) if name not in self._done]))
        for name in names:
            if name not in self._done:
                self._write([name])
                result = json.loads(json.dumps(next(results)))
                self._done[name] = result, time.monotonic() - self._last
                self._write([name, *self._done[name]])
            self.clock, self._last = self.clock + self._done[name][1], time.monotonic()
        return [self._done[name][0] for name in names]

    def keep(self, name: str, graph: Graph) -> None:
        described = to_json(graph, constants := Constants())
        with draft_of(self.folder / f"{name}.safetensors") as draft:
            write_tensors(constants.arrays(), draft)
            (self.folder / f"{name}.json").write_text(json.dumps(described))
            draft.replace(self.folder / draft.name)

    def kept(self, name: str) -> Graph:
        with open(self.folder / f"{name}.safetensors", "rb") as file:
            return from_json(json.loads((self.folder / f"{name}.json").read_bytes()), read_tensors(file).__getitem__)
