"""Copies between the host and the device that do not wait for the device."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def integers(values: Sequence[int]) -> NDArray[np.int32]:
    """Faster than np.array, which first inspects every value."""
    return np.frombuffer(array("i", values), np.int32)


def staging(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Bytes on the host, to fill in place and then send with `non_blocking`."""
    return torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values if values.flags.carray else values.copy())
    if device.type == "cpu":
        return tensor
    # PyTorch does not hand a pinned block out again until the copy from it has run.
    return tensor.pin_memory().to(device, non_blocking=True)


class HostCopy:
    """Starts copying tensors to the host now. `arrays` waits for those alone, not for later steps."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = None
        if tensors[0].is_cuda:
            self._done = torch.cuda.current_stream(tensors[0].device).record_event()

    def arrays(self) -> list[NDArray[Any]]:
        if self._done is not None:
            self._done.synchronize()
        return [tensor.numpy() for tensor in self._tensors]
