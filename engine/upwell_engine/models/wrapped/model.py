"""The `Model` that wraps transformers' modules."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from upwell_engine.errors import LoadError
from upwell_engine.kernels.interface import Batch, Shapes
from upwell_engine.models.decoder import BYTES_PER_WEIGHT
from upwell_engine.models.part import WeightLoader
from upwell_engine.models.protocol import CacheSpec, StateSpec
from upwell_engine.models.wrapped.adapters import adapt, watching_rows
from upwell_engine.models.wrapped.check import choose_path, short_run
from upwell_engine.models.wrapped.config import WrappedArchitecture, quietly
from upwell_engine.models.wrapped.invariance import Seamless, replace_rowwise_modules
from upwell_engine.models.wrapped.network import Network
from upwell_engine.models.wrapped.paged import Paged
from upwell_engine.models.wrapped.weights import Weights

SAME_TOKENS = "the same tokens under any load"


class WrappedModel:
    """Only running a model shows what cache it needs, so this maps the weights and runs them on the host."""

    accelerates = False

    def __init__(self, model: WrappedArchitecture, stored_dtype: torch.dtype) -> None:
        module, self._unread = model.load_network(stored_dtype)
        self._model, self._network = model, Network(module, model.vocab_size)
        self.context = min([model.context, *_position_limits(module)])
        with quietly(), torch.no_grad():
            self._weights = Weights(module)
            with watching_rows(module) as self._has_token_rows:
                self._runs, self._why_not_paged = choose_path(model, self._network, self._weights)
        self._mode: AbstractContextManager[Any] = nullcontext()
        self._is_invariant = False
        self.cache_specs: Sequence[CacheSpec | StateSpec]
        self.path = "transformers" if isinstance(self._runs, Paged) else "transformers-cache"
        if isinstance(self._runs, Paged):
            self.cache_specs, heads = self._runs.cache_specs, self._runs.head_shapes
        else:
            token_bytes = self._runs.token_numbers() * torch.float32.itemsize
            state = StateSpec(0, snapshots=False, token_bytes=token_bytes, release=self._runs.release)
            self.cache_specs, heads = [state], set()
            self._runs.states.clear()
        hidden_size = module.get_input_embeddings().weight.shape[1]
        self.kernel_shapes = Shapes(hidden_size, model.vocab_size, False, set(), heads)

    def weight_bytes(self, quantization: str | None) -> tuple[int, int]:
        matrices, rest = self._weights.sizes()
        return int(matrices * BYTES_PER_WEIGHT[quantization]), 2 * rest

    @torch.no_grad()
    def load(self, loader: WeightLoader) -> None:
        self._kernels = kernels = loader.kernels
        if kernels.cache_dtype.itemsize == 1:
            raise LoadError(f"{self._model.name} runs through transformers, which rules out an fp8 KV cache")
        self._weights.pack(kernels, loader.dtype)
        for name, module in self._network.module.named_modules():
            if self._has_token_rows.get(module) and module in self._weights.packed:
                adapt(self._network, name, module, self._weights.packed[module], loader)
        if kernels.device.type != "cpu":
            return
        replace_rowwise_modules(self._network.module, kernels)
        if isinstance(self._runs, Paged):
            with Seamless() as mode:
                short_run(self._runs, self._network, kernels)
            self._is_invariant = mode.holds
            if mode.holds and mode.is_needed:
                self._mode = mode

    def scale_cache(self, scales: Sequence[tuple[float, float]]) -> None:
        raise NotImplementedError("`load` refuses an fp8 cache")

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        with self._mode:
            return self._runs.forward(batch, cache, self._kernels)

    def default_settings(self, on_cpu: bool) -> dict[str, Any]:
        if not isinstance(self._runs, Paged):
            return self._runs.default_limits
        return {"kv_cache_dtype": "float32"} if on_cpu and not self._runs.bears_float16 else {}

    def describe(self) -> str:
        lacks = ["the native path's speed", "tensor parallel", *self._model.lacks]
        if isinstance(self._runs, Paged):
            path = "on Upwell's KV pages"
        else:
            path = f"on its own cache, one sequence at a time, as {self._why_not_paged}"
            lacks += filter(None, ["prefix caching", "speculation", self._runs.feeding.value])
        if not self._is_invariant:
            lacks.append(SAME_TOKENS)
        line = f"{self._model.name} runs through transformers' modules {path}; it lacks "
        line += f"{', '.join(lacks[:-1])} and {lacks[-1]}"
        if self._unread:
            line += f"; transformers leaves {len(self._unread)} tensors unread, such as {self._unread[0]}"
        return line


def _position_limits(network: nn.Module) -> list[int]:
    """RoBERTa and its kin number positions from after their padding, so their tables end early."""
    tables = (module for name, module in network.named_modules() if name.endswith("position_embeddings"))
    return [
        table.num_embeddings - table.padding_idx - 1
        for table in tables
        if isinstance(table, nn.Embedding) and table.padding_idx is not None
    ]
