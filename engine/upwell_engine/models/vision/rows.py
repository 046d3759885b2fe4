"""What an image is to the language model: rows that take the place of some tokens' embeddings."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from upwell_engine.kernels.interface import Batch


class Encoded(NamedTuple):
    """One image, on the host."""

    rows: Tensor
    """[N, levels, hidden]. Level 0 is the embedding, and Qwen3-VL adds level i before layer i."""
    positions: NDArray[np.int32] | None
    """With M-RoPE, [3, N]: each row's time, height and width, counted from the first row's position."""


@dataclass(frozen=True, kw_only=True)
class ImageBatch(Batch):
    """A step that computes rows of images. Its pass cannot be replayed, since PyTorch puts them in place."""

    image_rows: Tensor  # [N] among the T tokens
    image_values: Tensor  # float32 [N, levels * hidden]
    axes: Tensor | None
    """With M-RoPE, [3, T] positions. `positions` then counts the rows of the tables in `ropes`."""
    horizons: Tensor | None
    """As in `Attention`, if an image's tokens attend both ways."""
    ropes: dict[Any, Tensor] = field(default_factory=dict)
    """Made by the first layer that needs each."""
