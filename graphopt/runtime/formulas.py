"""Sizes as a saved folder spells them: arithmetic on named sizes, such as `768*batch*length`."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "Mod": operator.mod,
    "Min": min,
    "Max": max,
    "Eq": operator.eq,
    "Ne": operator.ne,
}


def formulas(texts: Iterable[str]) -> Callable[[Mapping[str, int]], list[Any]]:
    """A function from the named sizes to the value of each formula."""
    code = compile(f"[{', '.join(map(str, texts))}]", "<sizes>", "eval")
    scope = {"__builtins__": {}, **FUNCTIONS}
    return lambda sizes: eval(code, scope, sizes)
