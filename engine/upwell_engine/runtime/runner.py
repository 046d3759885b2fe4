"""Turns the scheduler's steps into tensors, and runs them."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upwell_engine.kernels.interface import Batch, Forward, Kernels
from upwell_engine.kernels.transfer import to_device
from upwell_engine.parallel.group import ALONE, Group
from upwell_engine.runtime.devices import using
from upwell_engine.sampling.sampler import SampledTokens
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.step import Step

Packet = NDArray[np.int32]
"""A step in one buffer, which makes one transfer: a header, the fields of `Batch`, then pages to copy.

The header says whether any id is still being sampled, and how long each of the other parts is.
"""
HEADER_LENGTH = 9


class Runner:
    def __init__(
        self, kernels: Kernels, forward: Forward, pools: list[Tensor], page_size: int, group: Group = ALONE
    ) -> None:
        """Each pool is [layers, pages, ...]."""
        self._kernels, self._forward, self._page_size, self._group = kernels, forward, page_size, group
        # As bytes, because PyTorch cannot index fp8 on every device.
        self._pools = [pool.view(torch.uint8) for pool in pools]
        self._previous_tokens = torch.empty(0)
        self.tell_other_ranks: Callable[[Packet], None] = lambda packet: None

    @torch.inference_mode()
    def launch(self, step: Step) -> SampledTokens | None:
        """Queues the step on the device. None if it has no logits."""
        packet, logit_positions = self._flatten(step)
        self.tell_other_ranks(packet)
        with using(self._kernels.device):
            logits = self._run(packet)
            if len(logit_positions) == 0:
                return None
            sampled = SampledTokens(self._kernels, step, logits, logit_positions)
        self._previous_tokens = sampled.tokens
        return sampled

    @torch.inference_mode()
    def follow(self, packet: Packet) -> None:
        """Takes part in a step that rank 0 has launched."""
        self._run(packet)

    @torch.inference_mode()
    def logits(self, step: Step) -> Tensor:
        """Runs the step on this rank alone, and samples nothing. The next step overwrites the result."""
        with using(self._kernels.device):
            return self._run(self._flatten(step)[0])

    def drain(self, scheduler: Scheduler) -> None:
        """Runs every sequence of a scheduler to its limit."""
        while step := scheduler.plan():
            if sampled := self.launch(step):
                scheduler.commit(step, sampled.wait()[0])

    def _flatten(self, step: Step) -> tuple[Packet, NDArray[Any]]:
        starts, ends, logit_counts = map(_integers, (step.starts, step.ends, step.logit_counts))
        counts = ends - starts
        offsets = np.zeros(len(counts) + 1, np.int32)
        counts.cumsum(out=offsets[1:])
        ids = _integers(step.ids)
        owner = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(ids)) + (starts - offsets[:-1])[owner]
        table = np.frombuffer(step.page_table, np.int32).reshape(len(counts), -1)
        slots = table[owner, positions // self._page_size] * self._page_size + positions % self._page_size
        logit_rows = np.flatnonzero(positions >= (ends - logit_counts)[owner])
        copies = np.array(step.copies, np.int32).ravel()

        parts = [ids, positions, slots, offsets, ends, table.ravel(), logit_rows, copies]
        header = [int(ids.min() < 0), *map(len, parts)]
        return np.concatenate([header, *parts], dtype=np.int32), positions[logit_rows]

    def _run(self, packet: Packet) -> Tensor:
        has_pending_ids, *lengths = packet[:HEADER_LENGTH].tolist()
        parts = to_device(packet[HEADER_LENGTH:], self._kernels.device).split_with_sizes(lengths)
        ids, positions, slots, offsets, ends, table, logit_rows, copies = parts
        if lengths[-1]:
            for pool in self._pools:
                pool[:, copies[1::2]] = pool[:, copies[::2]]
        if has_pending_ids:
            if self._group.rank == 0:
                ids = torch.where(ids < 0, self._previous_tokens[(-1 - ids).clamp_(min=0)], ids)
            ids = self._group.from_leader(ids)
        return self._forward(
            Batch(ids, positions, slots, offsets, ends, table.view(len(ends), -1), logit_rows)
        )


def _integers(values: Sequence[int]) -> NDArray[np.int32]:
    """Faster than np.array, which first inspects every value."""
    return np.frombuffer(array("i", values), np.int32)
