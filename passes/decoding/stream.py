"""The tokens that a model writes, and the proof that each depends only on those before it.

After packing, every node that has a row for each token works on its rows apart, except attention. So the model is
causal if its attention is, and if all else that enters those rows comes from positions alone.
"""

import functools
from collections.abc import Callable, Mapping

import torch

from graphopt.ir import Graph, Node, Size, ancestry, build, evaluate
from graphopt.ir.build import is_fixed, is_op, reshape
from graphopt.ir.graph import inherit
from graphopt.ir.ops import ELEMENTWISE, REDUCTIONS
from graphopt.ir.sizes import is_static, is_symbolic, symbols_in
from graphopt.passes.decoding.positions import Positions, Refusal, check_ignores_length, with_sizes
from graphopt.runtime.generating.roles import Roles

# Takes an attention, its query, key and value for the new tokens (or None for an encoder's), and its bias.
Attend = Callable[[Node, Node, Node | None, Node | None, Node | None], Node]

_BY_ROW = {*ELEMENTWISE, "linear", "norm", "embedding", "rotary", "minmax", "quantize", "dequantize", "reshape"}
_BY_ROW |= {"expand", "dispatch", "loads", "combine", "attention", "pack"}
_ALONG_ONE_AXIS = {*REDUCTIONS, "slice", "cat", "softmax", "cumsum", "top_k"}


class Stream:
    def __init__(self, graph: Graph, roles: Roles) -> None:
        self.graph, self.roles, self.inputs = graph, roles, {node.attrs["name"]: node for node in graph.inputs}
        self.batch, self.length = self.inputs[roles.ids].shape
        if (output := graph.outputs[roles.scores]).op != "unpack" or is_static([self.batch]):
            raise Refusal("its tokens could not be packed")
        self.scores, self.layout = output.args
        self.count = self.layout.attrs["count"]
        self.nodes = [x for x in ancestry([self.scores], self._read_by) if self._is_own(x) or x.op == "loads"]
        attention = [node for node in self.nodes if node.op == "attention"]
        self.own = [node for node in attention if node.args[5] is self.layout]
        self.cross = [node for node in attention if node not in self.own]
        self._check_mask()
        for node in self.nodes:
            self._check(node)
        self._check_encoder()

    @property
    def source_layout(self) -> Node:
        return self.cross[0].args[5]

    def _is_own(self, node: Node) -> bool:
        return node.rank > 0 and is_symbolic(ratio := node.shape[0] / self.count) and ratio.is_Integer

    def _read_by(self, node: Node) -> list[Node]:
        """The operands that have a row for each token, or should have."""
        if node.op == "attention":
            return [*node.args[: 3 if node.args[5] is self.layout else 1]]
        is_inside = node.op == "loads" or (self._is_own(node) and node.op != "pack")
        return [*node.operands] if is_inside else []

    def _check_mask(self) -> None:
        real, wanted = self.layout.args
        sizes, masks = {self.batch: 1, self.length: 2}, [self.inputs[name] for name in self.roles.masks]
        if wanted or not {x for x in ancestry([real]) if x.op == "input"} <= set(masks):
            raise Refusal("it finds its padding by other means than a mask")
        if not evaluate([real], {x: torch.ones(1, 2, dtype=x.dtype) for x in masks}, sizes)[0].all():
            raise Refusal("its mask is not 1 for a real token")

    def _check(self, node: Node) -> None:
        axis = node.args[1] if node.op == "gather" else node.attrs.get("dim") if node.op in _ALONG_ONE_AXIS else None
        is_by_row = node.op in _BY_ROW or axis or (node.op == "permute" and node.args[1][0] == 0)
        is_by_row = is_by_row or (node.op == "index" and node.args[1][0] is None)
        others = [x for x in self._read_by(node) if not self._is_own(x) and x.op != "loads" and not is_fixed(x)]
        if not is_by_row or others or (node.op in ELEMENTWISE and any(map(is_symbolic, node.args))):
            raise Refusal(f"{node.op} in {node.origin} may mix tokens")
        if node.op in ("attention", "pack") and node.args[4 if node.op == "attention" else 1] is not self.layout:
            raise Refusal(f"{node.origin} does not work on the written tokens alone")
        if node in self.own and node.attrs.get("right") != 0:
            raise Refusal(f"{node.origin} attends to later tokens")

    def _check_encoder(self) -> None:
        written = {self.inputs[name] for name in self.roles.by_token}
        for node in self.cross:
            is_plain = not node.args[3] and not node.attrs.keys() & {"left", "right"}
            if not node.args[5] or node.args[5] is not self.source_layout or node.args[5].args[1] or not is_plain:
                raise Refusal(f"{node.origin} is not plain attention to one packed encoder")
        if written.intersection(ancestry(x for node in self.cross for x in node.args[1:3])):
            raise Refusal("its encoder reads the tokens that it writes")

    def rebuilt(self, positions: Node, given: Mapping[str, Node], attend: Attend, width: Size) -> Node:
        """The scores of new tokens at these positions, which are below `width`.

        `given` has their ids, and any other input that they have.
        """
        (rows,) = positions.shape
        sizes = {self.count: rows} if self.count.is_Symbol else {self.batch: rows, self.length: 1}
        positional, new = self._positional(positions, given, width), dict[Node, Node]()
        for node in self.nodes:
            if node.op == "pack":
                found = build.expand(positional(node.args[0], 3, 1), (1, rows, node.shape[1]))
                found = reshape(found, (rows, node.shape[1]))
            elif node.op == "attention":
                query, key, value = (new.get(x) for x in node.args[:3])
                assert query
                found = attend(node, query, key, value, node.args[3] and positional(node.args[3], 4, 2))
            else:
                found = with_sizes(node, sizes).with_operands(lambda x: new.get(x, x))
            new[node] = inherit(found, node.origin)
        return new[self.scores]

    def _positional(self, positions: Node, given: Mapping[str, Node], width: Size) -> Callable[[Node, int, int], Node]:
        """For one row without padding, as each token's positions are those that it would have in such a row."""
        sizes = {self.batch: 1, self.length: width}
        new = {self.inputs[name]: with_sizes(self.inputs[name], sizes) for name in given}
        finder = Positions(positions, {new[self.inputs[name]]: x for name, x in given.items()})
        new |= {x: build.full((1, width), 1, x.dtype) for x in map(self.inputs.__getitem__, self.roles.masks)}
        new |= {self.inputs[name]: reshape(build.arange(width), (1, width)) for name in self.roles.positions}
        allowed, known = set(ancestry([positions, *given.values()])), set(symbols_in([width, *positions.shape]))

        @functools.cache
        def positional(root: Node, rank: int, axis: int) -> Node:
            sources = ancestry([root])
            if mixing := next((x for x in sources if any(is_op(y, "unpack") for y in x.operands)), None):
                raise Refusal(f"{mixing.origin or mixing.op} mixes tokens outside attention")
            for node in (node for node in sources if node not in new):
                check_ignores_length(node, self.length)
                new[node] = with_sizes(node, sizes).with_operands(new.__getitem__)
            found = finder.at(reshape(new[root], build.to_rank(new[root].shape, rank)), axis)
            for node in ancestry([found], lambda node: () if node in allowed else node.operands):
                if node not in allowed and (node.op == "input" or not known.issuperset(node.symbols)):
                    raise Refusal(f"{root.origin or 'a layer'} reads more than a token's own id and position")
            return found

        return positional
