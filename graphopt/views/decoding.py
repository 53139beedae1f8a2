"""How a model generates.

{"cache_bits": 8 or 32, "entry_bytes": [for a written token, for an encoder's],
 "tokens": measured, "forward": KL divergence of a forward pass, "stepped": of the same tokens decoded one by one}
"""

from typing import Any


def rows(view: dict[str, Any]) -> list[tuple[str, str]]:
    kind = "int8" if view["cache_bits"] == 8 else "float32"
    cache = f"a cache in {kind}, {view['entry_bytes'][0] / 1e3:.3g} kB a token"
    loss = f"KL divergence {view['stepped']:.2g} over {view['tokens']} tokens (forward pass: {view['forward']:.2g})"
    return [("generates", f"with {cache}; {loss}")]
