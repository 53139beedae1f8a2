"""A compiled model: called as the original was, saved, and loaded."""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphopt.errors import OptionError
from graphopt.report import Export, Report
from graphopt.runtime import processor
from graphopt.runtime.folder import Folder, write_folder
from graphopt.runtime.generating.decoder import Decoder
from graphopt.runtime.outputs import Result, assemble, described
from graphopt.runtime.runner import Runner
from graphopt.runtime.signature import Signature

if TYPE_CHECKING:
    from graphopt.ir import Graph
    from graphopt.quality import Evidence


class Model:
    """Any number of threads may call one model at once."""

    def __init__(self, files: Mapping[str, bytes], runner: Runner) -> None:
        self.files, self.runner = dict(files), runner
        self.signature = Signature.from_json(json.loads(files["signature.json"]))
        self.evidence: Evidence | None = None  # what `optimize` judged it by, for export; it is never saved

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return assemble(self.signature.structure, self.runner.call(self.signature, self.signature.named(args, kwargs)))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Writes on from the prompts, as a Hugging Face model does. It takes the inputs, and options such as
        `max_new_tokens`, `num_beams`, `do_sample`, `seed` and `streamer`.
        """
        return self.decoder.generate(args, kwargs)

    @functools.cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.files, self.signature, self.runner)

    def eval(self) -> "Model":
        """Does nothing, so that evaluation code written for a `torch.nn.Module` runs as it is."""
        return self

    @property
    def threads(self) -> int:
        return self.runner.threads

    @property
    def instruction_set(self) -> str:
        return self.runner.instruction_set

    @property
    def backend(self) -> str:
        return self.runner.backend

    @property
    def report(self) -> Report:
        return Report.from_json(json.loads(self.files["report.json"]))

    @functools.cached_property
    def graph(self) -> "Graph":
        """The graph that was compiled. Reading this imports torch."""
        from graphopt.ir.serial import from_json

        return from_json(json.loads(self.files["graph.json"]), self.runner.weight)

    @functools.cached_property
    def outputs(self) -> dict[str, Result]:
        """The type and shape of each tensor in the output, by name and in order."""
        return described(json.loads(self.files["graph.json"]), self.signature.structure)

    def save(self, folder: str | os.PathLike[str]) -> None:
        write_folder(folder, self.runner.home, {**self.files, **self.runner.contents()})

    def export_onnx(
        self,
        path: str | os.PathLike[str],
        provider: str = "cpu",
        *,
        standard_ops: bool = False,
        samples: Iterable[Any] | None = None,
        with_past: bool = False,
    ) -> Export:
        """Writes an ONNX file in the form that suits `provider`: "cpu", "cuda" or "tensorrt".

        The file is run and held to the model's quality budget first. A loaded model has lost its samples, so give it
        some; without them it is checked on random inputs. `standard_ops` is for runtimes other than ONNX Runtime.
        If `with_past`, `path` is a folder for the files that generate with past keys and values.
        """
        from graphopt.exporting import export_onnx

        return export_onnx(self, path, provider, standard_ops, samples, with_past)


def load(folder: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Opens a saved folder. A folder holds native code, so open only those that you trust."""
    saved = Folder(folder)
    runner = import_module(f"graphopt.runtime.{saved.runner}").open_runner(saved, thread_count(threads))
    taken = runner.contents()
    return Model({name: saved.read(name) for name in saved.files if name not in taken}, runner)


def thread_count(threads: int | None) -> int:
    if threads is not None and not (hasattr(threads, "__index__") and 1 <= threads <= 1024):
        raise OptionError(f"threads must be a whole number from 1 to 1024, not {threads!r}")
    return int(threads or processor.usable_cores())
