"""A compiler for PyTorch transformers: a model in, a tuned int8 model out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphopt.errors import (
    BuildError,
    CaptureError,
    DataError,
    FolderError,
    GraphError,
    GraphoptError,
    InputError,
    OptionError,
    QualityError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from graphopt.api import optimize, trace, trainable
    from graphopt.comparing.api import compare
    from graphopt.comparing.results import Comparison
    from graphopt.metrics import bleu, perplexity
    from graphopt.packaging import package
    from graphopt.passes import BigBird, Distil, Experts, Heads, Int8, Prune, Replace
    from graphopt.report import Report
    from graphopt.runtime.model import Model, load
    from graphopt.searching.api import search

__version__ = "0.7.0"
__all__ = [
    "BigBird",
    "BuildError",
    "CaptureError",
    "Comparison",
    "DataError",
    "Distil",
    "Experts",
    "FolderError",
    "GraphError",
    "GraphoptError",
    "Heads",
    "InputError",
    "Int8",
    "Model",
    "OptionError",
    "Prune",
    "QualityError",
    "Replace",
    "Report",
    "UnsupportedError",
    "bleu",
    "compare",
    "load",
    "optimize",
    "package",
    "perplexity",
    "search",
    "trace",
    "trainable",
]

# Imported on first use, so that serving a saved folder never loads torch or TVM.
_HOMES = {
    "optimize": "api",
    "trace": "api",
    "compare": "comparing.api",
    "Comparison": "comparing.results",
    "bleu": "metrics",
    "perplexity": "metrics",
    "package": "packaging",
    "trainable": "api",
    "BigBird": "passes",
    "Distil": "passes",
    "Experts": "passes",
    "Heads": "passes",
    "Replace": "passes",
    "search": "searching.api",
    "Int8": "passes",
    "Prune": "passes",
    "Report": "report",
    "Model": "runtime.model",
    "load": "runtime.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphopt' has no attribute {name!r}")
    return getattr(import_module(f"graphopt.{_HOMES[name]}"), name)
