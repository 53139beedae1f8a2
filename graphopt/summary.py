"""Counts what the passes did to a graph, for the report."""

from graphopt.backends.fusion import base
from graphopt.budget import Recipe
from graphopt.ir import Graph, routing
from graphopt.passes import Int8
from graphopt.passes.routed.refit import Refit
from graphopt.report import Quality

_NARROWEST_EMBEDDING = 16
_MOVED = 0.01  # a relative error, and so a cosine of about 0.99


def layer_counts(exact: Graph, final: Graph) -> dict[str, list[int]]:
    """For each rewrite, the layers that got it and those that could have."""
    attention, linears, tables = (final.find(op) for op in ("attention", "linear", "embedding"))
    outliers, routers = {node.args[2] for node in linears}, routing.routers(final)
    linears = [node for node in linears if node not in outliers and node not in routers]
    missed = [node for node in final.find("softmax") if any(user and user.op == "matmul" for user in final.users[node])]
    rounded = [node.args[0] for node in linears if node.args[0].op == "dequantize"]
    sparse = sum("pattern" in node.attrs for node in attention)
    return {
        "fused attention": [len(attention), len(attention) + len(missed)],
        "packed attention": [sum(node.args[5] is not None for node in attention), len(attention)],
        "block-sparse attention": [sparse, len(attention) if sparse else 0],
        "feed-forward": [len(exact.find("ffn"))] * 2,
        "int8 linear": [sum(node.args[1].op == "dequantize_weight" for node in linears), len(linears)],
        "at 7 bits": [sum(node.attrs["bits"] == 7 for node in rounded), len(rounded)],
        "int8 embedding": [sum(node.args[0].op == "dequantize_weight" for node in tables), len(tables)],
    }


def weight_bytes(graph: Graph) -> int:
    return sum(x.nbytes for x in {node.tensor for node in graph.find("constant")})


def left_alone(final: Graph, asked: Recipe, chosen: Recipe) -> list[str]:
    notes, routers = [], routing.routers(final)
    for before, after in zip(asked, chosen):
        if isinstance(after, Refit) and after != before and not after.narrows:
            notes.append(f"every feed-forward layer: left dense, as {after.name} broke the budget at each width")
        if isinstance(before, Int8) and isinstance(after, Int8):
            if stepped := after.keep_float[len(before.keep_float) :]:
                notes.append(f"{some(list(stepped))}: kept in float32 to hold the budget")
            linears = (node for node in final.find("linear") if node not in routers)
            if narrow := [node.origin for node in linears if node.args[1].shape[0] < Int8.NARROWEST]:
                notes.append(f"{some(narrow)}: kept in float32, as too few outputs to gain from int8")
    preferences = {base(x) for node in final.find("attention") for x in node.args[6:]}
    if products := [node.origin for node in final.find("matmul") if node not in preferences]:
        notes.append(f"{some(products)}: a product of two computed tensors, run in float32 and on no tuned kernel")
    return notes


def moved_embeddings(final: Graph, quality: Quality) -> list[str]:
    is_wide = (
        x.rank > 1 and isinstance(x.shape[-1], int) and x.shape[-1] >= _NARROWEST_EMBEDDING for x in final.outputs
    )
    errors = {name: x.get("relative error", 0) for (name, x), wide in zip(quality.outputs.items(), is_wide) if wide}
    return [
        f"{name} has moved, to a cosine of about {max(1 - error, -1):.2f} with the original's. Do not mix the two: "
        "rebuild any index of embeddings with this model"
        for name, error in errors.items()
        if error > _MOVED
    ]


def some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
