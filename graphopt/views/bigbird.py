"""Block-sparse attention.

The view has the pass's "preset", "choice", "block", "window", "dense_up_to" and "positions"; "rows", which counts the
judged rows that were long enough to be sparse, and all of them; and "layers". A layer has a "name", "extras" for each
head (null for a dense one), the shares of attention "mass" and of "work" that it keeps (null if not measured), and a
"picture": for each block of queries and of keys, the share of heads that join them (null if the layer is unchanged).
"""

import itertools
import math
from typing import Any

_SHADES = " .:-+*#"
_SIDE = 16  # characters
_ACROSS = 5  # pictures


def rows(view: dict[str, Any]) -> list[tuple[str, str]]:
    layers, (long, judged) = view["layers"], view["rows"]
    drawn = [(number, layer) for number, layer in enumerate(layers, 1) if layer["picture"]]
    has_extras = any(any(layer["extras"]) for _, layer in drawn)
    extras = {"random": "random extras", "content": "extras chosen by content"}[view["choice"]]
    lines = [
        f"{len(drawn)} of {len(layers)} layers are sparse: blocks of {view['block']}, a window of {view['window']}, "
        + (extras if has_extras else "no extras")
        + f", {view['block']} added global tokens" * (view["preset"] == "etc"),
        f"rows of up to {view['dense_up_to']} tokens stay dense; {long} of the {judged} judged rows were longer",
    ]
    if view["positions"]:
        lines.append(
            f"extended to {view['positions']} positions; the drop is against the original on one tile at a time"
        )
    lines += [f"{number:>2} {layer['name']}: {_kept(layer)}" for number, layer in enumerate(layers, 1)]
    for start in range(0, len(drawn), _ACROSS):
        pictures = ([f"{number:<{_SIDE + 2}}", *_draw(layer["picture"])] for number, layer in drawn[start:][:_ACROSS])
        lines += [" ".join(parts).rstrip() for parts in zip(*pictures)]
    return list(zip(itertools.chain(["bigbird"], itertools.repeat("")), lines))


def _kept(layer: dict[str, Any]) -> str:
    if not layer["picture"]:
        return "unchanged"
    counts = [count for count in layer["extras"] if count is not None]
    low, high, dense = min(counts), max(counts), len(layer["extras"]) - len(counts)
    text = f"{low}{f' to {high}' * (high > low)} extra blocks" + f", {dense} dense heads" * (dense > 0)
    if layer["mass"] is None:
        return text
    return f"{text}; keeps {layer['mass']:.0%} of the attention mass for {layer['work']:.0%} of the work"


def _draw(picture: list[list[float]]) -> list[str]:
    """Queries go down and keys across. A cell that covers several blocks shows their mean."""
    inner, side = len(picture) - 2, min(_SIDE, len(picture)) - 2  # the first block and the last have cells of their own
    cells = [
        range(*pair) for pair in itertools.pairwise([0, *(1 + inner * n // side for n in range(side + 1)), inner + 2])
    ]

    def shade(queries: range, keys: range) -> str:
        share = sum(picture[query][key] for query in queries for key in keys) / len(queries) / len(keys)
        return _SHADES[math.ceil(share * (len(_SHADES) - 1))]

    return [f"|{''.join(shade(queries, keys) for keys in cells)}|".ljust(_SIDE + 2) for queries in cells]
