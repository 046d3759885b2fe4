"""A few kernel calls, built once, for a forward pass that runs Python between them and cannot be recorded."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from upwell_engine.kernels.cpu import calls
from upwell_engine.kernels.cpu.library import Library
from upwell_engine.kernels.cpu.recording import Immediate
from upwell_engine.kernels.interface import Batch


class NativeBatches:
    """Converts a step's batch once, for all its layers."""

    def __init__(self, library: Library) -> None:
        self._immediate, self._batch = Immediate(library), None
        self._made: dict[int | None, calls.Batch] = {}

    def address(self, batch: Any, rows: calls.Rows, window: int | None) -> int:
        if batch is not self._batch:
            self._batch, self._made = batch, {}
        if window not in self._made:
            self._made[window] = self._immediate.batch(batch, rows, window)
        return ctypes.addressof(self._made[window])


class Prebuilt(Immediate):
    """Notes the calls that a function makes on `example`, and makes them again on other rows."""

    def __init__(self, library: Library, width: int, batches: NativeBatches) -> None:
        super().__init__(library)
        self.example = torch.empty(1, width, device="meta")
        self._width, self._batches, self._rows = width, batches, calls.Rows()
        self._tensors = [self.example]
        self._calls: list[calls.Arguments] = []
        self._window: int | None = None

    def batch(self, batch: Batch, rows: calls.Rows, window: int | None = None) -> calls.Batch:
        self._window = window
        return calls.Batch()

    def input(self, x: Tensor) -> tuple[calls.Rows, Tensor]:
        return self._rows, x

    def output(self, rows: calls.Rows, width: int) -> tuple[Tensor, Tensor]:
        self._tensors.append(y := torch.empty(1, width, device="meta"))
        return y, y

    def submit(self, call: calls.Arguments) -> None:
        self._calls.append(call)

    def finish(self, result: Tensor) -> None:
        index = {id(tensor): at for at, tensor in enumerate(self._tensors)}
        self._result, self._widths = index[id(result)], [each.shape[1] for each in self._tensors[1:]]
        self._pointers = [
            (call, field, index[id(value)])
            for call in self._calls
            for field, value in call.referents.items()
            if id(value) in index
        ]
        self._batched = [call for call in self._calls if "batch" in call.referents]
        self._call_list = calls.call_list(self._calls)

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        *rows, width = x.shape
        if width != self._width:
            raise ValueError(f"a prebuilt call takes rows of {self._width} numbers, not {width}")
        tensors = [x.float().contiguous()]
        for each in self._widths:
            tensors.append(torch.empty(*rows, each, dtype=torch.float32))
        self._rows.count = x.numel() // width
        for call, field, at in self._pointers:
            setattr(call, field, tensors[at].data_ptr())
        for call in self._batched:
            call.batch = self._batches.address(batch, self._rows, self._window)
        self._library.run(self._call_list)
        return tensors[self._result]
