"""Puts models on this rank's device, each with a KV pool, warm and ready to run."""

from dataclasses import dataclass

import torch

from upwell_engine.checkpoints.source import Source
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.interface import BatchLimits
from upwell_engine.models.decoder import Decoder
from upwell_engine.models.shards import split_model
from upwell_engine.models.weights import WeightLoader, Weights
from upwell_engine.parallel.group import Group
from upwell_engine.runtime import host
from upwell_engine.runtime.devices import Placement, place_on_cpu, place_on_gpu
from upwell_engine.runtime.memory import MemoryBudget, weight_bytes
from upwell_engine.runtime.runner import Runner
from upwell_engine.sampling.policy import Policy, draw_record
from upwell_engine.sampling_params import SamplingParams
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.scheduler.step import Step
from upwell_engine.settings import EngineSettings
from upwell_engine.speculation.draft_model import Shadow

# The prefix cache fills whatever it is given in the end, so a CPU's default pool is modest.
CPU_POOL_BYTES = 4 * 2**30
CPU_POOL_SHARE = 0.25
FILTERED_DRAW = draw_record(SamplingParams(top_k=50, top_p=0.9, seed=0), 0)


@dataclass(frozen=True)
class Running:
    scheduler: Scheduler
    runner: Runner
    context: int


class Stage:
    """Every rank builds one, in step with the others. The first source is the model; a second drafts."""

    placement: Placement
    models: list[Running]

    def __init__(
        self, settings: EngineSettings, sources: list[Source], gpu: Gpu | None, group: Group
    ) -> None:
        self._settings, self._sources, self._group = settings, sources, group
        self._parts = [split_model(source.model, group.size) for source in sources]
        self._context = settings.max_model_len or sources[0].model.context
        if gpu is None:
            self._load_on_cpu()
            return
        sizes = [
            (source.checkpoint.nbytes // group.size, 0)
            if source.checkpoint.quantization
            else weight_bytes(part, settings.quantization)
            for source, part in zip(sources, self._parts, strict=True)
        ]
        budget = MemoryBudget(gpu, settings, sizes)
        try:
            self._load_on_gpu(gpu, budget)
        except torch.OutOfMemoryError:
            raise budget.refusal("and memory ran out while loading them or trying the largest step") from None

    def _load_on_cpu(self) -> None:
        self.placement = place_on_cpu(self._settings, self._sources[0].stored_dtype, self._group)
        pool_bytes = min(CPU_POOL_BYTES, int(host.memory_limit() * CPU_POOL_SHARE)) // self._group.size
        self._open_pools(self._load_weights(), pool_bytes // self._page_bytes())

    def _load_on_gpu(self, gpu: Gpu, budget: MemoryBudget) -> None:
        settings = self._settings
        self.placement = place_on_gpu(settings, self._sources[0].stored_dtype, self._group, gpu, self._parts)
        weights = self._load_weights()
        gpu.release_unused_memory()
        # The profiling pass: all that serving needs, graphs included, on pools of one page.
        trials = [
            self._assemble(*pair, 1, self._context) for pair in zip(self._sources, weights, strict=True)
        ]
        for index in range(len(trials)):
            self._run_largest_step(trials[index])
        needed = settings.num_kv_blocks or self._pages_for(settings.max_model_len or 1)
        affordable = budget.affordable_pages(self._page_bytes(), needed)
        del trials
        gpu.release_unused_memory()
        self._open_pools(weights, affordable)

    def _load_weights(self) -> list[Weights]:
        kernels, dtype = self.placement.kernels, getattr(torch, self.placement.weight_dtype)
        return [
            WeightLoader(s.checkpoint, s.model, kernels, dtype, self._group).load() for s in self._sources
        ]

    def _page_bytes(self) -> int:
        """Of one page in each model's pool."""
        per_token = sum(2 * part.layers * part.kv_heads * part.head_dim for part in self._parts)
        return per_token * self._settings.block_size * self.placement.kernels.cache_dtype.itemsize

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._settings.block_size)

    def _open_pools(self, weights: list[Weights], affordable: int) -> None:
        usable = self.placement.max_num_seqs * self._pages_for(self._context)
        pages = self._group.least(self._settings.num_kv_blocks or max(1, min(affordable, usable)))
        context = min(self._context, pages * self._settings.block_size)
        self.models = [
            self._assemble(*pair, pages, context) for pair in zip(self._sources, weights, strict=True)
        ]
        for model in self.models:
            self._warm_up(model, pages)

    def _assemble(self, source: Source, weights: Weights, pages: int, context: int) -> Running:
        placement, page_size = self.placement, self._settings.block_size
        kernels, context = placement.kernels, min(context, source.model.context)
        decoder = Decoder(source.model, weights, kernels, context, pages, page_size, self._group)
        limits = BatchLimits(
            placement.max_num_batched_tokens, placement.max_num_seqs, self._pages_for(context)
        )
        forward = kernels.accelerate(decoder.forward, limits) if placement.accelerate else decoder.forward
        runner = Runner(kernels, forward, decoder.cache, page_size, self._group)
        return Running(self._scheduler(pages), runner, context)

    def _scheduler(self, pages: int) -> Scheduler:
        limits, page_size = self.placement, self._settings.block_size
        return Scheduler(
            pages,
            page_size,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
            limits.max_logit_rows,
            limits.halving_context,
        )

    def _warm_up(self, model: Running, pages: int) -> None:
        """A prefill and a decode, on a scheduler of their own so that no counter or cached page remains."""
        scheduler, length = self._scheduler(pages), min(8, model.context - 1)
        scheduler.add(
            Sequence([0] * length, min(length + 2, model.context), 0, Shadow(Policy(FILTERED_DRAW)))
        )
        model.runner.drain(scheduler)

    def _run_largest_step(self, model: Running) -> None:
        """The whole token budget, with as many rows as may be drawn and scored. All of it is in page 0."""
        limits = self.placement
        lengths = _dealt(limits.max_num_batched_tokens, [model.context] * limits.max_num_seqs)
        lengths = tuple(filter(None, lengths))
        owner = Shadow(Policy(FILTERED_DRAW, scores_output=True))
        step = Step(
            sequences=tuple(Sequence([0], model.context, 0, owner) for _ in lengths),
            starts=(0,) * len(lengths),
            ends=lengths,
            logit_counts=_dealt(limits.max_logit_rows, list(lengths)),
            ids=[0] * sum(lengths),
            page_table=bytes(4 * len(lengths) * self._pages_for(lengths[0])),
            copies=[(0, 0)] * limits.max_num_seqs,
        )
        if picks := model.runner.launch(step):
            picks.wait()


def _dealt(total: int, capacities: list[int]) -> tuple[int, ...]:
    """Fills each in turn, until `total` is spent."""
    shares = []
    for capacity in capacities:
        shares.append(min(capacity, total))
        total -= shares[-1]
    return tuple(shares)
