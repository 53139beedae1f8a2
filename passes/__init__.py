"""Rewrites of the graph. The exact ones always run; the lossy ones are held to the quality budget."""

from graphopt.passes.base import Context, Pass
from graphopt.passes.fuse import Fuse
from graphopt.passes.int8 import Int8
from graphopt.passes.pipeline import LOSSY, apply_all, apply_exact, parse

__all__ = ["LOSSY", "Context", "Fuse", "Int8", "Pass", "apply_all", "apply_exact", "parse"]
