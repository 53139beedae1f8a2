"""One rule for each ATen op: the same thing in the IR's fewer ops. Importing a module registers its rules."""

from graphopt.tracing.aten import arithmetic, layers, movement, reductions  # noqa: F401
from graphopt.tracing.aten.rules import RULES, Result, has_type, narrowed, rule

__all__ = ["RULES", "Result", "has_type", "narrowed", "rule"]
