"""Row selection moves up, so that tokens that nothing reads are not computed.

    select(f(x)) -> f(select(x))          select(attention(q, k, v)) -> attention(select(q), k, v)

A selection is a change of layout, `pack(unpack(x, all), few)`.
"""

from dataclasses import dataclass

from graphopt.ir import Graph, Node, build
from graphopt.ir.graph import map_leaves
from graphopt.ir.sizes import product
from graphopt.passes.base import Context, Pass


@dataclass(frozen=True)
class RowSelection(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        for few in [node for node in graph.find("token_layout") if node.attrs["count"] == node.shape[0]]:
            roots = [node for node in graph.find("pack") if node.args[1] is few and node.args[0].op == "unpack"]
            if roots:
                graph = push_selection(graph, roots, roots[0].args[0].args[1], few)
        return graph


def push_selection(graph: Graph, roots: list[Node], every: Node, few: Node) -> Graph:
    count, fewer = every.attrs["count"], few.attrs["count"]

    def has_tokens(node: Node) -> bool:
        return node.shape[:1] == (count,)

    def reads_only_selected(user: Node | None, x: Node) -> bool:
        if user is None:
            return False
        if user.op == "unpack":
            return all(reader in roots for reader in graph.users[user])
        return user in moved and (user.op != "attention" or x not in user.args[1:])

    moved: set[Node] = set()
    for node in reversed(graph.nodes):
        if (
            has_tokens(node)
            and node.op not in ("pack", "combine")  # which reads its rows in another order
            and "pattern" not in node.attrs
            and all(reads_only_selected(user, node) for user in graph.users[node])
        ):
            moved.add(node)

    new: dict[Node, Node] = {}

    def selected(x: Node) -> Node:
        if x in new or not has_tokens(x):
            return new.get(x, x)
        rows = build.reshape(x, (count, product(x.shape[1:])))
        grid = rows.args[0] if rows.op == "pack" else build.unpack(rows, every, 0.0)
        return build.reshape(build.pack(grid, few), (fewer, *x.shape[1:]))

    for node in (node for node in graph.nodes if node in moved):
        if node.op == "attention":
            args = (selected(node.args[0]), *node.args[1:4], few, node.args[5])
        else:
            args = map_leaves(lambda arg: selected(arg) if isinstance(arg, Node) else arg, node.args)
            args = (args[0], (fewer, *node.shape[1:])) if node.op in ("reshape", "expand") else args
        attrs = {name: attr for name, attr in node.attrs.items() if name != "integer"}  # that takes many queries
        new[node] = node.but(args=args, shape=(fewer, *node.shape[1:]), attrs=attrs)
    return graph.replace({root: new[rows] for root in roots if (rows := root.args[0].args[0]) in new})
