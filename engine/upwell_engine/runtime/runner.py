"""Turns the scheduler's steps into tensors, and runs them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upwell_engine.kernels.interface import Batch, Forward, Kernels
from upwell_engine.kernels.transfer import integers, to_device
from upwell_engine.parallel.group import ALONE, Group
from upwell_engine.runtime.devices import using
from upwell_engine.runtime.image_steps import image_parts, with_images
from upwell_engine.sampling.logits_processor import BatchProcessor
from upwell_engine.sampling.sampler import SampledTokens
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.step import Step

Packet = NDArray[np.int32]
"""A step in one buffer, which makes one transfer: a header, the fields of `Batch`, and pages to copy.

The header says whether any id is still being sampled, the page table's width, and each other part's length.
The table's rows lie end to end, so that one long sequence costs the host only its own pages.
"""
HEADER_LENGTH = 23
NOTHING = np.empty(0, np.int32)


class Logits(NamedTuple):
    rows: Tensor
    positions: NDArray[Any]
    """Of the token that each row follows."""


class Runner:
    def __init__(
        self,
        kernels: Kernels,
        forward: Forward,
        pools: list[Tensor],
        page_size: int,
        group: Group = ALONE,
        window_pools: Sequence[Tensor] = (),
        plain_forward: Forward | None = None,
    ) -> None:
        """Each pool is [layers, pages, ...]. `plain_forward` is `forward` before it was accelerated."""
        self._plain_forward = plain_forward or forward
        self._kernels, self._forward, self._page_size, self._group = kernels, forward, page_size, group
        self._pools, self._window_pools = list(map(_as_words, pools)), list(map(_as_words, window_pools))
        self._processor, self._previous_tokens = BatchProcessor(kernels), torch.empty(0)
        self.tell_other_ranks: Callable[[Packet], None] = lambda packet: None

    @torch.inference_mode()
    def forward(self, step: Step) -> Logits:
        """Queues the model's pass. The step before must be sampled, but need not be committed."""
        packet, positions = self._flatten(step)
        self.tell_other_ranks(packet)
        with using(self._kernels.device):
            return Logits(self._run(packet), positions)

    @torch.inference_mode()
    def sample(self, step: Step, logits: Logits) -> SampledTokens | None:
        """Queues the draws, if there are any. Edits read the tokens so far, so those must be committed."""
        if len(logits.positions) == 0:
            return None
        with using(self._kernels.device):
            sampled = SampledTokens(self._kernels, self._processor, step, *logits)
        self._previous_tokens = sampled.tokens
        return sampled

    def launch(self, step: Step) -> SampledTokens | None:
        return self.sample(step, self.forward(step))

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
                scheduler.commit(step, sampled.wait())

    def _flatten(self, step: Step) -> tuple[Packet, NDArray[Any]]:
        starts, ends, logit_counts = map(integers, (step.starts, step.ends, step.logit_counts))
        counts = ends - starts
        offsets = np.zeros(len(counts) + 1, np.int32)
        counts.cumsum(out=offsets[1:])
        ids = integers(step.ids)
        owner = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(ids)) + (starts - offsets[:-1])[owner]
        page_index, offset = np.divmod(positions, self._page_size)
        logit_rows = np.flatnonzero(positions >= (ends - logit_counts)[owner])
        width = max(map(len, step.page_table)) // 4

        def paging(table: list[bytes], copies: list[tuple[int, int]]) -> list[NDArray[Any]]:
            if not table:
                return [NOTHING] * 4
            widths = np.fromiter(map(len, table), np.int32) // 4
            firsts = widths.cumsum() - widths
            pages = np.frombuffer(b"".join([*table, bytes(4 * width)]), np.int32)
            slots = pages[firsts[owner] + page_index] * self._page_size + offset
            return [slots, pages, firsts, np.array(copies, np.int32).ravel()]

        rope_positions, images = image_parts(step, offsets, positions)
        parts = [
            ids,
            rope_positions,
            offsets,
            ends,
            logit_rows,
            *map(integers, (step.state_reads, step.state_writes)),
        ]
        parts += paging(step.page_table, step.copies) + paging(step.window_table, step.window_copies)
        slots = [sequence.adapter for sequence in step.sequences]
        adapters = integers(slots)[owner] if max(slots, default=-1) >= 0 else NOTHING
        parts += [adapters, adapters[logit_rows] if len(adapters) else NOTHING, *images]
        header = [int(ids.min() < 0), width, *map(len, parts)]
        return np.concatenate([header, *parts], dtype=np.int32), positions[logit_rows]

    def _run(self, packet: Packet) -> Tensor:
        has_pending_ids, width, *lengths = packet[:HEADER_LENGTH].tolist()
        parts = to_device(packet[HEADER_LENGTH:], self._kernels.device).split_with_sizes(lengths)
        ids, positions, offsets, ends, logit_rows, reads, writes = parts[:7]
        if has_pending_ids:
            if self._group.rank == 0:
                ids = torch.where(ids < 0, self._previous_tokens[(-1 - ids).clamp_(min=0)], ids)
            ids = self._group.from_leader(ids)
        slots, table = _open_pages(self._pools, width, *parts[7:11])
        batch = Batch(ids, positions, slots, offsets, ends, table, logit_rows)
        if parts[11].numel():
            slots, table = _open_pages(self._window_pools, width, *parts[11:15])
            batch = replace(batch, window_slots=slots, window_table=table)
        if reads.numel():
            batch = replace(batch, state_reads=reads, state_writes=writes)
        if parts[15].numel():
            batch = replace(batch, adapters=parts[15], logit_adapters=parts[16])
        if parts[17].numel():
            return self._plain_forward(with_images(batch, *parts[17:]))
        return self._forward(batch)


def _open_pages(
    pools: list[Tensor], width: int, slots: Tensor, pages: Tensor, firsts: Tensor, copies: Tensor
) -> tuple[Tensor, Tensor]:
    """Makes the copies. Returns the slots and the table."""
    if copies.numel():
        for pool in pools:
            pool[:, copies[1::2]] = pool[:, copies[::2]]
    return slots, widen(pages, firsts, width)


def widen(pages: Tensor, firsts: Tensor, width: int) -> Tensor:
    """Row i is pages[firsts[i]:][:width]."""
    return pages.unfold(0, width, 1).index_select(0, firsts)


def _as_words(pool: Tensor) -> Tensor:
    """Indexing moves an element at a time, so the widest is fastest. Nor can every device index fp8."""
    pages = pool.flatten(2).view(torch.uint8)
    return pages if pages.shape[2] % 8 else pages.view(torch.int64)
