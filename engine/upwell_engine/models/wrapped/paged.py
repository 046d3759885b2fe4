"""The faster path: a whole step is one run of tokens to transformers, and attention is ours, on our pages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedConfig
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from upwell_engine.kernels.interface import Attention, Batch, HeadShape, Kernels
from upwell_engine.models.protocol import CacheSpec
from upwell_engine.models.wrapped.network import Network, Unsuited

IMPLEMENTATION = "upwell"
KEYS_AND_VALUES = (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)
UNDERSTOOD = {"position_ids", "logits_to_keep", "s_aux"}

# Some models drop the keyword arguments that could carry the step to their attention layers.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@contextmanager
def _attending(attend: Callable[..., Tensor]) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


@dataclass(frozen=True)
class CausalMask:
    """Takes a mask's place. It is no tensor, so a model that would edit its mask fails the check."""

    window: int | None


def _mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> CausalMask | str:
    """Models make masks that no layer uses, so only a layer that gets one can object to it."""
    is_chunked = local_size and local_size == getattr(config, "attention_chunk_size", None)
    return "another kind" if use_vmap or is_chunked else CausalMask(local_size)


def _attention(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _attend.get()(*arguments, **options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


class Layer(NamedTuple):
    """One call of attention in a forward pass. A module that is called twice is two layers."""

    heads: int
    spec: CacheSpec
    scale: float
    softcap: float | None
    sinks: Tensor | None

    def over(self, pages: Tensor, kernels: Kernels) -> Callable[..., Tensor]:
        kv_heads, size, window = self.spec
        sinks = None if self.sinks is None else self.sinks.to(kernels.device, torch.float32).flatten()
        attention = Attention(self.heads, kv_heads, size, self.scale, window, None, None, None, pages)
        attention = replace(attention, softcap=self.softcap, sinks=sinks)

        def attend(qkv: Tensor, batch: Batch) -> Tensor:
            return kernels.attend(kernels.rope_and_store(qkv, attention, batch), attention, batch)

        return kernels.prebuild(attend, (self.heads + 2 * kv_heads) * size)


class Paged:
    bears_float16 = True
    """Pythia's keys, for one, differ by far less than their size, and 16 bits lose that."""

    def __init__(self, network: Network) -> None:
        self._network, self._layers = network, list[Layer]()
        cache = network.new_cache()
        if cache is None or not all(type(layer) in KEYS_AND_VALUES for layer in cache.layers):
            raise Unsuited("it keeps more than keys and values")
        self._configs = {
            id(config): (config, config._attn_implementation)
            for module in network.module.modules()
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig)
        }
        self._bound: tuple[Sequence[Tensor], list[Callable[..., Tensor]]] = (), []

    def start(self) -> None:
        """Takes over the network's attention, and finds its layers by running it."""
        for config, _ in self._configs.values():
            config._attn_implementation_internal = IMPLEMENTATION
        cache = _WatchedCache(self._network.module.config, self._layers)
        two = torch.arange(2)
        with _attending(self._discover):
            self._network(two, two, two, cache, use_cache=True)
        if not self._layers:
            raise Unsuited("its attention cannot be replaced")

    def stop(self) -> None:
        for config, original in self._configs.values():
            config._attn_implementation_internal = original

    def _discover(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> Tensor:
        (_, heads, tokens, size), kv_heads = query.shape, key.shape[1]
        if key.shape != value.shape or size % 2:
            raise Unsuited("its attention is latent, or its heads are of an odd size")
        if not isinstance(attention_mask, CausalMask) or key.shape[::2] != (1, 2) or tokens != 2:
            raise Unsuited("its attention is not plainly causal")
        for name, given in options.items():
            if isinstance(given, Tensor) and name not in UNDERSTOOD:
                raise Unsuited(f"its attention takes {name}")
        spec, scale = CacheSpec(kv_heads, size, attention_mask.window), options.get("scaling") or size**-0.5
        self._layers.append(Layer(heads, spec, float(scale), options.get("softcap"), options.get("s_aux")))
        return query.transpose(1, 2).contiguous()

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.spec for layer in self._layers]

    @property
    def head_shapes(self) -> set[HeadShape]:
        return {
            HeadShape(heads, kv_heads, size, False, False)._replace(
                has_softcap=bool(softcap), has_sinks=sinks is not None
            )
            for heads, (kv_heads, size, _), _, softcap, sinks in self._layers
        }

    def forward(self, batch: Batch, cache: Sequence[Tensor], kernels: Kernels) -> Tensor:
        if self._bound[0] is not cache:
            self._bound = (
                cache,
                [layer.over(pages, kernels) for layer, pages in zip(self._layers, cache, strict=True)],
            )
        layers: Iterator[Callable[..., Tensor]] = iter(self._bound[1])

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            heads, tokens, size = query.shape[1:]
            qkv = torch.cat([query, key, value], dim=1).transpose(1, 2).reshape(tokens, -1)
            return next(layers)(qkv, batch).view(1, tokens, heads, size)

        self._network.adapters = tuple(x for x in (batch.adapters, batch.logit_adapters) if x is not None)
        with _attending(attend):
            return self._network(batch.ids, batch.positions, batch.logit_rows)[0]


class _WatchedCache(DynamicCache):
    """A layer that counts its position from the cache may differ only far into a text, past the check."""

    def __init__(self, config: Any, layers_found: list[Layer]) -> None:
        super().__init__(config=config)
        self._layers_found = layers_found

    def get_seq_length(self, *arguments: Any, **options: Any) -> Any:
        if self._layers_found:
            raise Unsuited("its layers count positions from its cache")
        return super().get_seq_length(*arguments, **options)
