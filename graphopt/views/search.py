"""What a search tried, and the models that no other beat in speed, size and quality at once.

{"candidates": sketched, "finalists": built, "crashes": a message for each, "seconds",
 "confirmed": the fields of a `Quality`, without labels, on rows that nothing was chosen by,
 "front": [{"speedup": over the default, "bytes", "drop", "recipe", "chosen"}]}
"""

from typing import Any


def rows(view: dict[str, Any]) -> list[tuple[str, str]]:
    tried = f"{view['candidates']} candidates and {view['finalists']} finalists in {view['seconds']:.0f} s"
    crashes = f"; {len(view['crashes'])} crashed, the first with {view['crashes'][0]}" if view["crashes"] else ""
    confirmed = f"drop {view['confirmed']['drop']:.3%} without labels, on {view['confirmed']['rows']} new rows"
    return [("search", tried + crashes), ("confirmed", confirmed), *(("front", _point(**x)) for x in view["front"])]


def _point(speedup: float, bytes: int, drop: float, recipe: list[dict[str, Any]], chosen: bool) -> str:
    passes = ", ".join(step["pass"] for step in recipe) or "float32"
    return f"{speedup:.2f}x the default, {bytes / 1e6:.1f} MB, drop {drop:.3%}: {passes}" + " (chosen)" * chosen
