"""All that the runtime knows of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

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


class Model(Protocol):
    """One rank's share of a model. It knows its shape and size before it reads any weight."""

    context: int
    cache_specs: list[CacheSpec]
    kernel_shapes: Shapes

    def weight_bytes(self, quantization: str | None) -> tuple[int, int]:
        """On a GPU: of the layers' matrices, which can be offloaded, and of the rest."""

    def load(self, loader: WeightLoader) -> None: ...

    def scale_cache(self, scales: Sequence[tuple[float, float]]) -> None:
        """Sets each layer's `Attention.cache_scales`."""

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        """A `Forward`, given each layer's pages."""
