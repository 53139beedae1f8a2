"""The graph IR: typed SSA nodes with symbolic sizes."""

from graphopt.ir import caching, relative, routing
from graphopt.ir.graph import Graph, Interner, Node, ancestry
from graphopt.ir.interpreter import evaluate, run
from graphopt.ir.sizes import Shape, Size
from graphopt.ir.verifier import verify

__all__ = [
    "Graph",
    "Interner",
    "Node",
    "Shape",
    "Size",
    "ancestry",
    "caching",
    "evaluate",
    "relative",
    "routing",
    "run",
    "verify",
]
