"""Where a tensor's batch and length lie, and the same ops on its tokens alone. Token packing is built on this."""

from dataclasses import dataclass

from graphopt.ir import Node, Shape, Size, build
from graphopt.ir.build import expand, permute, reshape, to_rank
from graphopt.ir.ops import ELEMENTWISE, REDUCTIONS
from graphopt.ir.sizes import is_static, product, quotient

Spot = tuple[int, Size]  # an axis, and the size of what lies inside the batch or the length on that axis


@dataclass(frozen=True)
class Tokens:
    """A tensor as [tokens, width]. Batch and length are known by their strides, which no reshape changes."""

    rows: Node
    strides: tuple[Size, Size]


class Grid:
    """The batch and length of one stream of tokens."""

    def __init__(self, layout: Node) -> None:
        self.layout, self.sizes, self.count = layout, layout.shape, layout.attrs["count"]

    def spots(self, shape: Shape, strides: tuple[Size, Size]) -> list[Spot] | None:
        """None if either lies across two axes, or if a token's width is not fixed."""
        spots = []
        for size, stride in zip(self.sizes, strides):
            for axis in range(len(shape)):
                inner = quotient(stride, product(shape[axis + 1 :]))
                if inner is not None and quotient(shape[axis], inner * size) is not None:
                    spots.append((axis, inner))
                    break
        return spots if len(spots) == 2 and is_static(self.per_token(shape, spots)) else None

    def per_token(self, shape: Shape, spots: list[Spot]) -> Shape:
        rest = list(shape)
        for size, (axis, _) in zip(self.sizes, spots):
            rest[axis] = quotient(rest[axis], size) or rest[axis] / size
        return tuple(rest)

    @staticmethod
    def strides(shape: Shape, spots: list[Spot]) -> tuple[Size, Size]:
        batch, length = (inner * product(shape[axis + 1 :]) for axis, inner in spots)
        return batch, length

    def guess(self, shape: Shape) -> list[Spot] | None:
        """The spots of a tensor that has one axis of each size."""
        is_fixed = is_static(self.sizes[1:])
        if shape[:2] == self.sizes and not (is_fixed and len(shape) > 3):  # an image's height may equal it by chance
            spots: list[Spot] = [(0, 1), (1, 1)]
        elif not is_fixed and all(shape.count(size) == 1 for size in self.sizes):
            spots = [(shape.index(size), 1) for size in self.sizes]
        else:
            return None
        return spots if is_static(self.per_token(shape, spots)) else None

    def _split(self, shape: Shape, strides: tuple[Size, Size]) -> tuple[Shape, tuple[int, ...]]:
        """The shape as (a, batch or length, b, the other, c), and the order that brings batch and length first."""
        outer = int(quotient(strides[0], strides[1] * self.sizes[1]) is None)
        inner = 1 - outer
        a = quotient(product(shape), strides[outer] * self.sizes[outer])
        b = quotient(strides[outer], strides[inner] * self.sizes[inner])
        return (a, self.sizes[outer], b, self.sizes[inner], strides[inner]), (1 + 2 * outer, 1 + 2 * inner, 0, 2, 4)

    def to_grid(self, x: Node, strides: tuple[Size, Size]) -> Node:
        """A dense tensor as [batch, length, width]."""
        split, order = self._split(x.shape, strides)
        return reshape(permute(reshape(x, split), order), (*self.sizes, product(split[::2])))

    def from_grid(self, x: Node, shape: Shape, strides: tuple[Size, Size]) -> Node:
        """The inverse of `to_grid`, for `x` of any length, with the axes left split."""
        split, order = self._split(shape, strides)
        return permute(reshape(x, (*x.shape[:2], *split[::2])), [order.index(axis) for axis in range(5)])

    def pack(self, x: Node, spots: list[Spot]) -> Tokens:
        strides = self.strides(x.shape, spots)
        return Tokens(build.pack(self.to_grid(x, strides), self.layout), strides)

    def apply(self, node: Node, packed: dict[Node, Tokens]) -> Tokens | None:
        """The node on packed operands. None if it mixes tokens."""
        if not (lead := next((x for x in node.operands if x in packed), None)):
            return None
        if node.op == "reshape":
            return packed[lead]
        if (spots := self.spots(lead.shape, packed[lead].strides)) is None:
            return None
        if node.op == "permute":
            rest, order = self.per_token(lead.shape, spots), node.args[1]
            rows = permute(reshape(packed[lead].rows, (self.count, *rest)), (0, *(axis + 1 for axis in order)))
            return self._tokens(rows, node, [(order.index(axis), inner) for axis, inner in spots])
        if node.op == "embedding" and node.args[0] not in packed:
            ids = packed[lead].rows
            ids = reshape(ids, ids.shape[:1]) if ids.shape[1] == 1 else ids
            return self._tokens(build.embedding(node.args[0], ids), node, spots)
        if node.op in ("linear", "ffn", "norm") and lead is node.args[0]:
            return self._local(node, packed, spots, node.rank - 1, node.operands[:1])
        if node.op == "experts" and lead is node.args[0]:
            return self._local(node, packed, spots, node.rank - 1, (lead, *filter(None, node.args[5:])))
        if node.op == "gather" and node.args[1] == node.rank - 1 and len({x.shape[:-1] for x in node.operands}) == 1:
            return self._local(node, packed, spots, node.rank - 1, node.operands)
        if node.op in ELEMENTWISE or node.op in ("expand", "rotary"):
            spots = [(axis + node.rank - lead.rank, inner) for axis, inner in spots]
            return self._local(node, packed, spots, node.rank - 1 if node.op == "rotary" else None, node.operands)
        if node.op in REDUCTIONS or node.op in ("slice", "cat", "softmax", "cumsum", "top_k"):
            return self._local(node, packed, spots, node.attrs["dim"], node.operands)
        return None

    def _tokens(self, rows: Node, node: Node, spots: list[Spot]) -> Tokens:
        return Tokens(reshape(rows, (self.count, product(rows.shape[1:]))), self.strides(node.shape, spots))

    def _local(
        self, node: Node, packed: dict[Node, Tokens], spots: list[Spot], dim: int | None, data: tuple[Node, ...]
    ) -> Tokens | None:
        """An op that works along `dim`, or on each element, and lines its `data` operands up axis by axis."""
        token_axes = {axis for axis, _ in spots}
        if dim in token_axes or not is_static(rest := self.per_token(node.shape, spots)):
            return None
        if any(x in packed for x in node.operands if x not in data):
            return None
        kept = [axis for axis, size in enumerate(rest) if size != 1 or axis == dim] or [node.rank - 1]
        operands = {}
        for x in data:
            shape = to_rank(x.shape, node.rank)
            if x not in packed and is_static(shape) and all(shape[axis] == 1 for axis in token_axes):
                operands[x] = reshape(x, tuple(shape[axis] for axis in kept))
                continue
            whole = tuple(node.shape[axis] if axis in token_axes else size for axis, size in enumerate(shape))
            if not is_static(own := self.per_token(whole, spots)):
                return None
            tokens = packed[x] if x in packed else self.pack(expand(x, whole), spots)
            if (x in packed and shape != whole) or tokens.strides != self.strides(whole, spots):
                return None
            operands[x] = reshape(tokens.rows, (self.count, *(own[axis] for axis in kept)))
        shape = (self.count, *(rest[axis] for axis in kept))
        if node.op == "expand":
            return self._tokens(expand(operands[data[0]], shape), node, spots)
        attrs = {**node.attrs, "dim": kept.index(dim) + 1} if dim is not None and "dim" in node.attrs else node.attrs
        local = node.with_operands(lambda x: operands.get(x, x)).but(shape=shape, attrs=attrs)
        if node.op == "gather":
            local = local.but(args=(local.args[0], len(kept), local.args[2]))
        return self._tokens(local, node, spots)
