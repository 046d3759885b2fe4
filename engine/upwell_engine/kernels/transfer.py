"""Copies between the host and the device that do not wait for the device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array if array.flags.carray else array.copy())
    if device.type == "cpu":
        return tensor
    # PyTorch does not hand a pinned block out again until the copy from it has run.
    return tensor.pin_memory().to(device, non_blocking=True)


class HostCopy:
    """Starts copying tensors to the host now. `lists` waits for those alone, not for later steps."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = None
        if tensors[0].is_cuda:
            self._done = torch.cuda.current_stream(tensors[0].device).record_event()

    def lists(self) -> list[Any]:
        if self._done is not None:
            self._done.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
