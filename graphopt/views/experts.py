"""Routed layers.

{"layers": [{"name", "width": an expert's neurons, "top_k", "loads": each expert's share of the tokens,
             "work_saved": a share of the dense layer's or of running every expert, "weights_added": a count}],
 "control": the fields of a `Quality`, for static pruning to the same widths; there is none unless a pass narrowed them}
"""

from typing import Any

_BARS = " ▁▂▃▄▅▆▇█"


def rows(view: dict[str, Any]) -> list[tuple[str, str]]:
    found = [("experts", _layer(**layer)) for layer in view["layers"]]
    if control := view.get("control"):
        measures = ", ".join(f"{name} {x:.3g}" for output in control["outputs"].values() for name, x in output.items())
        found.append(("control", f"static pruning to the same widths: drop {control['drop']:.3%}; {measures}"))
    return found


def _layer(name: str, width: int, top_k: int, loads: list[float], work_saved: float, weights_added: int) -> str:
    effect = f"{work_saved:.0%} less work, {weights_added / 1e6:+.2f}M weights"
    if len(loads) == 1:
        return f"{name}: pruned to {width} neurons, {effect}"
    bars = "".join(_BARS[-int(-8 * share // (max(loads) or 1))] for share in loads)
    spread = f"loads {min(loads):.1%} to {max(loads):.1%} {bars}"
    return f"{name}: {top_k} of {len(loads)} x {width} neurons, {effect}, {spread}"
