"""Block-sparse attention on its own, at awkward sizes, for every back end's tests."""

import torch

from graphopt.ir import Graph, Node, build
from graphopt.ir.blocks import EVERY, Pattern
from graphopt.ir.sizes import floordiv, symbol
from graphopt.passes import bigbird_extras

BATCH, LENGTH = symbol("batch"), symbol("length")
CASES = {
    "bigbird": ((4, 2, 24, 40), {"pattern": Pattern(20, (2, 0, EVERY, 1), first=2, dense_up_to=130)}),
    "causal": ((2, 1, 64, 64), {"pattern": Pattern(40, (1, 0), window=0, last=0, dense_up_to=64), "right": 0}),
    "checkpoint": ((2, 2, 5, 7), {"pattern": Pattern(6, (0, 0), dense_up_to=42, first_weight=4.0)}),
    "wide": ((1, 1, 64, 64), {"pattern": Pattern(72, (0,), window=0)}),
    "band": ((3, 3, 33, 64), {"left": 70, "right": 9}),
}


def sparse_graph(name, **more):
    (heads, key_heads, depth, value_depth), attrs = CASES[name]
    attrs = {**attrs, **more, "heads": heads, "key_heads": key_heads, "scale": depth**-0.5}
    widths = {"q": heads * depth, "k": key_heads * depth, "v": key_heads * value_depth}
    parts = [build.placeholder(part, (BATCH, LENGTH, width), torch.float32) for part, width in widths.items()]
    real, wanted = (build.placeholder(flag, (BATCH, LENGTH), torch.bool) for flag in ("real", "wanted"))
    if name == "checkpoint":
        bias = build.elementwise("where", real, build.cast(0.0, torch.float32), build.cast(-1e4, torch.float32))
        args = (*parts, build.reshape(bias, (BATCH, 1, 1, LENGTH)), None, None)
        return Graph(
            (*parts, real), (Node("attention", args, (BATCH, LENGTH, heads * value_depth), torch.float32, attrs),)
        )
    layout, preference = build.token_layout(real, wanted, symbol(f"tokens_{name}")), []
    if (pattern := attrs.get("pattern")) and any(pattern.extras):
        blocks, table = floordiv(LENGTH + pattern.block - 1, pattern.block), torch.Generator().manual_seed(0)
        liked = build.constant(torch.randint(5, (1, heads, 20, 20), generator=table).float())  # with many ties
        preference = [build.narrow(build.narrow(liked, 2, 0, blocks), 3, 0, blocks)]
    args = (*(build.pack(part, layout) for part in parts), None, layout, layout, *preference)
    result = Node("attention", args, (layout.attrs["count"], heads * value_depth), torch.float32, attrs)
    if name == "causal":
        result = result.but(
            args=(*args[:6], bigbird_extras.preference(result, pattern.block, "content", 0, Graph((), ())))
        )
    return Graph((*parts, real, wanted), (build.unpack(result, layout, 0.0),))


def sparse_inputs(graph, length=333):
    """Rows that are full, short, empty, padded on the left, and full of holes. Their first position is always read."""
    random = torch.Generator().manual_seed(0)
    real = torch.arange(length) < torch.tensor([[length], [length * 3 // 8], [0], [length * 25 // 32], [length]])
    real[3], real[4] = real[3].flip(0), torch.rand(length, generator=random) < 0.7
    inputs = {x.attrs["name"]: torch.randn(5, length, x.shape[2], generator=random) for x in graph.inputs[:3]}
    inputs = {name: x.bfloat16().float() for name, x in inputs.items()}
    inputs |= {"real": real, "wanted": (torch.arange(length) == 0).repeat(5, 1)}
    if len(graph.inputs) == 4:
        real[2, 0] = True
    return {x.attrs["name"]: inputs[x.attrs["name"]] for x in graph.inputs}
