"""One call of a transformers model, whatever arguments its class takes."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache


class Unsuited(Exception):
    """Says why a model cannot take a path."""


class Network:
    def __init__(self, module: Any, vocab_size: int) -> None:
        self.module, self.vocab_size = module, vocab_size
        self._takes = inspect.signature(module.forward).parameters
        self.adapters: tuple[Tensor, ...] = ()
        """The slots of the next call's tokens and of its logit rows, or one slot for all."""
        # Remote code still has the older name.
        self._cache_name = "past_key_values" if "cache" not in self._takes else "cache"

    def new_cache(self) -> Any:
        """As `generate` makes it. None leaves that to the model."""
        supports = getattr(self.module, "_supports_default_dynamic_cache", bool)
        return DynamicCache(config=self.module.config) if supports() else None

    def __call__(
        self, ids: Tensor, positions: Tensor | None, rows: Tensor, cache: Any = None, use_cache: bool = False
    ) -> tuple[Tensor, Any]:
        """Takes one run of tokens. Returns float32 logits [rows, vocabulary], and the cache."""
        arguments = {"input_ids": ids.long()[None], "use_cache": use_cache, "return_dict": True}
        if cache is not None:
            arguments[self._cache_name] = cache
        if positions is not None:
            arguments["position_ids"] = positions.long()[None]
        picks = "logits_to_keep" in self._takes
        if picks:
            # Not every head can take no rows at all.
            arguments["logits_to_keep"] = rows.long() if len(rows) else 1
        output = self.module(**arguments)
        logits = output.logits[0]
        logits = (logits[: len(rows)] if picks else logits[rows.long()]).float()
        if logits.shape[1] != self.vocab_size:
            logits = F.pad(logits, (0, self.vocab_size - logits.shape[1]), value=-torch.inf)
        grown = getattr(output, self._cache_name, None)
        return logits.contiguous(), cache if grown is None else grown
