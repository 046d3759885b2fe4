"""Memory that the kernels stream through."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
CACHE_LINE = 64


def huge_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that the system supplies when they are first written, in huge pages if it has them."""
    size = math.prod(shape) * dtype.itemsize
    region = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE
    return whole[start : start + size].view(dtype).view(shape)


class Arena:
    """Lays buffers end to end, so that those smaller than a huge page can share one."""

    SLAB = 64 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """`size` bytes of zeros."""
        if size > len(self._rest):
            self._rest = huge_zeros((max(size, self.SLAB),), torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken
