"""The two things that can happen to a kernel call: it runs now, or it is recorded to run at every step."""

import weakref
from collections import defaultdict
from dataclasses import fields

import torch
from torch import Tensor

from upwell_engine.kernels.cpu import calls
from upwell_engine.kernels.cpu.buffers import Arena
from upwell_engine.kernels.cpu.library import Library
from upwell_engine.kernels.interface import Batch

INDICES = ("ids", "positions", "logit_rows", "adapters", "logit_adapters")


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype and tensor.is_contiguous() else tensor.to(dtype).contiguous()


def _point_rows(rows: calls.Rows, indices: Tensor | None) -> None:
    if indices is None:
        rows.count = 0
    else:
        rows.update(indices=dense(indices, torch.int32), count=indices.numel())


def _point_batch(native: calls.Batch, batch: Batch, tokens: int) -> None:
    sequences, table_width = batch.page_table.shape
    sizes = {
        "positions": tokens,
        "slots": tokens,
        "query_offsets": sequences + 1,
        "context_lengths": sequences,
    }
    if batch.state_reads is not None:
        sizes |= {"state_reads": sequences, "state_writes": tokens}
    for name, size in sizes.items():
        if getattr(batch, name).numel() != size:
            raise ValueError(f"the batch has {getattr(batch, name).numel()} {name}, not {size}")
    tensors = {name: dense(getattr(batch, name), torch.int32) for name in (*sizes, "page_table")}
    native.update(**tensors, sequences=sequences, table_width=table_width)


class Immediate:
    def __init__(self, library: Library) -> None:
        self._library = library

    def indices(self, tensor: Tensor) -> calls.Rows:
        rows = calls.Rows()
        _point_rows(rows, tensor)
        return rows

    def batch(self, batch: Batch, rows: calls.Rows, window: int | None = None) -> calls.Batch:
        native = calls.Batch()
        _point_batch(native, batch.for_window(window), rows.count)
        return native

    def input(self, x: Tensor) -> tuple[calls.Rows, Tensor]:
        """The tensor's rows, and what a call should point at to read it."""
        return calls.Rows(count=len(x)), dense(x, torch.float32)

    def output(self, rows: calls.Rows, width: int) -> tuple[Tensor, Tensor]:
        """A tensor for the caller, and what a call should point at to write it."""
        y = torch.empty(rows.count, width, dtype=torch.float32)
        return y, y

    def submit(self, call: calls.Arguments) -> None:
        self._library.run(calls.call_list([call]))


class Recording:
    """One forward pass as a list of calls, for batches of up to `capacity` tokens.

    The forward pass sees stand-ins for tensors. Once Python drops one, no later call can read its buffer, so
    the next output of that width takes the buffer over while it is still in the processor's cache.
    """

    def __init__(self, library: Library, capacity: int) -> None:
        self.capacity = capacity
        self.stand_in_batch = Batch(*(torch.empty(capacity, device="meta") for _ in fields(Batch)))
        self._library = library
        self._indices = {name: calls.Rows() for name in INDICES}
        self._batches: dict[int | None, calls.Batch] = defaultdict(calls.Batch)
        self._arena = Arena()
        self._live: dict[int, tuple[calls.Rows, Tensor]] = {}
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self._calls: list[calls.Arguments] = []

    def indices(self, tensor: Tensor) -> calls.Rows:
        for name, rows in self._indices.items():
            if tensor is getattr(self.stand_in_batch, name):
                return rows
        raise ValueError(f"a recorded forward pass can look rows up only by {', '.join(self._indices)}")

    def batch(self, batch: Batch, rows: calls.Rows, window: int | None = None) -> calls.Batch:
        if batch is not self.stand_in_batch or rows is self._indices["logit_rows"]:
            raise ValueError("a recorded forward pass must attend over the whole batch that it was given")
        return self._batches[window]

    def input(self, x: Tensor) -> tuple[calls.Rows, Tensor]:
        if id(x) not in self._live:
            raise ValueError("a recorded forward pass must touch tensors only through the kernels")
        return self._live[id(x)]

    def output(self, rows: calls.Rows, width: int) -> tuple[Tensor, Tensor]:
        if not self._free[width]:
            memory = self._arena.take(self.capacity * width * torch.float32.itemsize)
            self._free[width].append(memory.view(torch.float32).view(-1, width))
        stand_in, buffer = torch.empty(self.capacity, width, device="meta"), self._free[width].pop()
        self._live[id(stand_in)] = rows, buffer
        weakref.finalize(stand_in, self._release, id(stand_in), width)
        return stand_in, buffer

    def _release(self, key: int, width: int) -> None:
        self._free[width].append(self._live.pop(key)[1])

    def submit(self, call: calls.Arguments) -> None:
        self._calls.append(call)

    def finish(self, result: Tensor) -> None:
        self._result_rows, self._result = self.input(result)
        self._call_list = calls.call_list(self._calls)

    def replay(self, batch: Batch) -> Tensor:
        for name, rows in self._indices.items():
            _point_rows(rows, getattr(batch, name))
        for window, native in self._batches.items():
            _point_batch(native, batch.for_window(window), batch.ids.numel())
        self._library.run(self._call_list)
        return self._result[: self._result_rows.count]
