"""Turns the scheduler's steps into tensors, and runs them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upwell_engine.kernels.interface import Batch, Forward, Kernels
from upwell_engine.sampling.sampler import Picks
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.step import Step
from upwell_engine.transfer import to_device


class Runner:
    def __init__(self, kernels: Kernels, forward: Forward, cache: Tensor, page_size: int) -> None:
        """`cache` is [layers, pages, ...]."""
        self._kernels, self._forward, self._page_size = kernels, forward, page_size
        # As bytes, because PyTorch cannot index fp8 on every device.
        self._pages = cache.view(torch.uint8)
        self._previous_tokens = torch.empty(0)

    @torch.inference_mode()
    def launch(self, step: Step) -> Picks | None:
        """Queues the step on the device. None if it has no logits."""
        if step.copies:
            sources, targets = to_device(np.array(step.copies).T, self._kernels.device)
            self._pages[:, targets] = self._pages[:, sources]
        batch, logit_positions = self._flatten(step)
        logits = self._forward(batch)
        if len(logit_positions) == 0:
            return None
        picks = Picks(self._kernels, step, logits, logit_positions)
        self._previous_tokens = picks.tokens
        return picks

    def drain(self, scheduler: Scheduler) -> None:
        """Runs every sequence of a scheduler to its limit."""
        while step := scheduler.plan():
            if picks := self.launch(step):
                scheduler.commit(step, picks.wait()[0])

    def _flatten(self, step: Step) -> tuple[Batch, NDArray[Any]]:
        starts, ends, logit_counts = np.array([step.starts, step.ends, step.logit_counts], np.int32)
        counts = ends - starts
        offsets = np.zeros(len(counts) + 1, np.int32)
        counts.cumsum(out=offsets[1:])
        ids = np.array(step.ids, np.int32)
        owner = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(ids)) + (starts - offsets[:-1])[owner]
        table = np.frombuffer(step.page_table, np.int32).reshape(len(counts), -1)
        slots = table[owner, positions // self._page_size] * self._page_size + positions % self._page_size
        logit_rows = np.flatnonzero(positions >= (ends - logit_counts)[owner])

        parts = {
            "ids": ids,
            "positions": positions,
            "slots": slots,
            "query_offsets": offsets,
            "context_lengths": ends,
            "logit_rows": logit_rows,
            "page_table": table.ravel(),
        }
        # One buffer makes one transfer.
        joined = to_device(np.concatenate(list(parts.values()), dtype=np.int32), self._kernels.device)
        fields = dict(
            zip(parts, joined.split_with_sizes([len(part) for part in parts.values()]), strict=True)
        )
        fields["page_table"] = fields["page_table"].view(table.shape)
        if ids.min() < 0:
            sampled = self._previous_tokens[(-1 - fields["ids"]).clamp_(min=0)]
            fields["ids"] = torch.where(fields["ids"] < 0, sampled, fields["ids"])
        return Batch(**fields), positions[logit_rows]
