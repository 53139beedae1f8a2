"""A sentence-transformers folder as one module, so that its pooling is compiled too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphopt.errors import UnsupportedError

_POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, real: states[:, 0],
    "max": lambda states, real: states.masked_fill(real == 0, -1e9).amax(1),
    "mean": lambda states, real: (states * real).sum(1) / real.sum(1).clamp(min=1e-9),
}


class SentenceEncoder(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module, modules: list[dict[str, str]], read: Callable[[str], Any]) -> None:
        super().__init__()
        self.encoder, self.config = encoder, encoder.config
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        settings = read(f"{modules[0]['path']}/config.json") or {}
        stated = [
            name.removeprefix("pooling_mode_") for name, is_on in settings.items() if is_on is True and "mode" in name
        ]
        stated = settings.get("pooling_mode") or [name.removesuffix("s").removesuffix("_token") for name in stated]
        self.pools, self.normalizes = [stated] if isinstance(stated, str) else stated, "Normalize" in kinds
        if kinds not in (["Pooling"], ["Pooling", "Normalize"]) or not self.pools or set(self.pools) - set(_POOLS):
            raise UnsupportedError(
                f"the command line builds {', '.join(_POOLS)} pooling and Normalize, not {kinds} with {self.pools}; "
                "wrap the model in a module of your own and name it as file.py:factory"
            )

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Any:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        real = attention_mask[..., None].to(states.dtype)
        pooled = torch.cat([_POOLS[name](states, real) for name in self.pools], -1)
        return {"sentence_embedding": torch.nn.functional.normalize(pooled, dim=-1) if self.normalizes else pooled}
