"""Rewrites of the graph. The exact ones always run; the lossy ones are held to the quality budget."""

from graphopt.passes.base import Context, Pass
from graphopt.passes.bigbird import BigBird
from graphopt.passes.distillation import Distil
from graphopt.passes.experts import Experts
from graphopt.passes.fuse import Fuse
from graphopt.passes.heads import Heads
from graphopt.passes.int8 import Int8
from graphopt.passes.pipeline import LOSSY, apply_all, apply_exact, parse
from graphopt.passes.prune import Prune
from graphopt.passes.replace import Replace

__all__ = [
    "LOSSY",
    "BigBird",
    "Context",
    "Distil",
    "Experts",
    "Fuse",
    "Heads",
    "Int8",
    "Pass",
    "Prune",
    "Replace",
    "apply_all",
    "apply_exact",
    "parse",
]
