"""What lowering makes: calls of a few kinds of kernel on buffers.

A kernel's description holds all that its code depends on, so equal descriptions share one compiled kernel. Its
operands are the step's reads, then its writes, then its sizes.
"""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any

import torch

from graphopt.ir import Graph, Node, Size


@dataclass(frozen=True)
class Kernel:
    @cached_property
    def name(self) -> str:
        return f"{type(self).__name__.lower()}_{sha256(repr(self).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Matrix:
    """Rows that lie `stride` elements apart."""

    dtype: torch.dtype
    stride: int


@dataclass(frozen=True)
class Matmul(Kernel):
    """Reads x, weights, columns, [bounds], [pair sums, chains], [outliers], and [residual] or [where experts start].

    `columns` holds a row of biases, then for integers the scales, scale * sum, and each outlier channel's weights.
    """

    x: Matrix  # uint8 for the integer kernel
    depth: int
    width: int
    dtype: torch.dtype
    activation: str | None = None
    gated: bool = False
    residual: Matrix | None = None
    fixed_bounds: bool = False
    bits: int = 8  # with 7, there are pair sums and chains: see `pairing` and `chains`
    outliers: int = 0
    experts: int = 0  # whose weights and columns are stacked
    sparse: bool = False  # most of its codes are zero

    @property
    def stacking(self) -> str:
        """How the name of its weights' layout begins."""
        return f"{self.experts} " * bool(self.experts) + "gated " * self.gated

    @property
    def quantized(self) -> bool:
        return self.x.dtype == torch.uint8


@dataclass(frozen=True)
class Attention(Kernel):
    """Reads query, key, value, the spans and places of the queries and of the keys, [bias] and [preference].

    Its sizes are the most queries in a row, then the bias's strides, then the preference's from one row to the next.
    """

    query: Matrix
    key: Matrix
    value: Matrix
    dtype: torch.dtype
    depth: int
    value_depth: int
    has_bias: bool
    heads: int
    key_heads: int
    scale: float
    left: int | None = None
    right: int | None = None
    half: bool = False
    integer: bool = False
    pattern: tuple[Any, ...] | None = None  # the fields of a `Pattern`; it has a preference if it has extras


@dataclass(frozen=True)
class RelativeAttention(Attention):
    """In place of a bias it reads the two tables of `relative_scores`. Its last size is the length of a padded row."""


@dataclass(frozen=True)
class CachedAttention(Kernel):
    """Reads query, the cache's keys and values, [the rows' own], entries, counts and [bias]. Its size is their width.

    If it is quantized, each key or value is codes and then bounds.
    """

    query: Matrix
    depths: tuple[int, int]  # of a key and of a value
    key_heads: int
    quantized: bool
    has_own: bool
    has_bias: bool
    heads: int
    scale: float
    left: int | None = None


@dataclass(frozen=True)
class Layout(Kernel):
    """Reads [batch, length] roles. Its sizes are the batch, the length, and the count of tokens, which it sets.

    Writes spans [batch, (first token, real tokens, all tokens)], places [tokens, (row, position)], and slots
    [batch, length], which hold each position's token or -1.
    """


@dataclass(frozen=True)
class Routes(Kernel):
    """Sorts [tokens, k] choices by expert. Its size is the count of tokens.

    Writes where each expert's rows start and the last one's end, then places and slots as `Layout` does.
    """

    experts: int
    k: int


@dataclass(frozen=True, repr=False)
class Rows(Kernel):
    """Computes a small graph's outputs one row at a time. Its sizes are the graph's symbols."""

    fragment: Graph
    lead: int  # how many leading axes count rows
    dtypes: tuple[torch.dtype, ...]  # in which the outputs are stored

    @cached_property
    def symbols(self) -> list[Size]:
        return sorted({size for node in self.fragment.nodes for size in node.symbols}, key=str)

    def __repr__(self) -> str:
        return f"Rows({self.lead}, {self.dtypes}, {self.fragment})"


@dataclass(frozen=True)
class Read:
    node: Node
    offset: int = 0  # in elements
    by_row: bool = False  # a row of the step reads only the same row of this
    layout: str = "plain"  # of a constant: see `runtime.weights`


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    reads: list[Read]
    writes: list[Node]
    rows: Size
    work: Size  # in a row, in about the time of a multiply and add
    sizes: list[Size] = field(default_factory=list)
