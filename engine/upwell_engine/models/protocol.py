"""All that the runtime knows of a model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from upwell_engine.kernels.interface import Batch, Shapes
from upwell_engine.models.part import WeightLoader


class CacheSpec(NamedTuple):
    """What one layer keeps of each token."""

    kv_heads: int
    head_dim: int
    window: int | None

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return 2, self.kv_heads, page_size, self.head_dim


class StateSpec(NamedTuple):
    """What one recurrent layer keeps of each sequence. Its cache is float32 [slots, size]."""

    size: int
    snapshots: bool = True
    """Otherwise a sequence writes only the slot that it reads, and only after its last token. That rules out
    drafts and prefix hits, and forks compute all their tokens again."""
    token_bytes: int = 0
    """Of a cache that the model holds itself and that grows. The page count then bounds it."""
    release: Callable[[int], None] | None = None
    """Told of each slot that falls free, if there are no snapshots."""


class Model(Protocol):
    """One rank's share of a model. It knows its shape and size before it reads any weight."""

    path: str
    """Whose code it is, as `model_impl` names it."""
    context: int
    kernel_shapes: Shapes
    accelerates: bool
    """It computes only through the kernels, so it can be recorded, and is as batch invariant as they are."""

    @property
    def cache_specs(self) -> Sequence[CacheSpec | StateSpec]:
        """One for each layer that has a cache of its own."""

    def weight_bytes(self, quantization: str | None) -> tuple[int, int]:
        """On a GPU: of the layers' matrices, which can be offloaded, and of the rest."""

    def load(self, loader: WeightLoader) -> None: ...

    def default_settings(self, on_cpu: bool) -> dict[str, Any]:
        """Settings that suit it better than the device's defaults."""

    def describe(self) -> str | None:
        """Once loaded, a line for the operator on what its path lacks, if anything."""

    def scale_cache(self, scales: Sequence[tuple[float, float]]) -> None:
        """Sets each layer's `Attention.cache_scales`."""

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        """A `Forward`, given a tensor for each of `cache_specs`."""
