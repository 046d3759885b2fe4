"""Puts models on this rank's device, each with a KV pool, warm and ready to run."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch

from upwell_engine.checkpoints.source import Source
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.interface import BatchLimits, Forward
from upwell_engine.models.part import WeightLoader
from upwell_engine.models.protocol import Model
from upwell_engine.parallel.group import Group
from upwell_engine.request import SamplingParams
from upwell_engine.runtime import host
from upwell_engine.runtime.cache_scales import cache_scales
from upwell_engine.runtime.devices import Placement, place_on_cpu, place_on_gpu
from upwell_engine.runtime.memory import MemoryBudget
from upwell_engine.runtime.runner import Runner
from upwell_engine.sampling.logits_processor import LogitsProcessor
from upwell_engine.sampling.policy import Policy, draw_record
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.scheduler.step import Step
from upwell_engine.settings import EngineSettings

# The prefix cache fills whatever it is given in the end, so a CPU's default pool is modest.
CPU_POOL_BYTES = 4 * 2**30
CPU_POOL_SHARE = 0.25
FILTERED_DRAW = draw_record(SamplingParams(top_k=50, top_p=0.9, seed=0), 0)


@dataclass(frozen=True)
class LoadedModel:
    scheduler: Scheduler
    runner: Runner
    context: int


class ModelLoader:
    """Every rank builds one, in step with the others. The first source is the model; a second drafts."""

    placement: Placement
    models: list[LoadedModel]

    def __init__(
        self, settings: EngineSettings, sources: list[Source], gpu: Gpu | None, group: Group
    ) -> None:
        self._settings, self._sources, self._group = settings, sources, group
        self._models = [source.build(group.size) for source in sources]
        self._context = settings.max_model_len or self._models[0].context
        if gpu is None:
            self._load_on_cpu()
            return
        sizes = [
            (source.checkpoint.nbytes // group.size, 0)
            if source.checkpoint.quantization
            else model.weight_bytes(settings.quantization)
            for source, model in zip(sources, self._models, strict=True)
        ]
        budget = MemoryBudget(gpu, settings, sizes)
        try:
            self._load_on_gpu(gpu, budget)
        except torch.OutOfMemoryError:
            raise budget.refusal("and memory ran out while loading them or trying the largest step") from None

    def _load_on_cpu(self) -> None:
        self.placement = place_on_cpu(self._settings, self._sources[0].stored_dtype, self._group)
        pool_bytes = min(CPU_POOL_BYTES, int(host.memory_limit() * CPU_POOL_SHARE)) // self._group.size
        pages, context = self._pool_size(pool_bytes // self._page_bytes())
        self._load_weights(context)
        self._open_pools(pages, context)

    def _load_on_gpu(self, gpu: Gpu, budget: MemoryBudget) -> None:
        settings, stored_dtype = self._settings, self._sources[0].stored_dtype
        self.placement = place_on_gpu(settings, stored_dtype, self._group, gpu, self._models)
        for source in self._sources:
            source.checkpoint.keeps_fp8 = True
        self._load_weights(self._context)
        gpu.release_unused_memory()
        # The profiling pass: all that serving needs, graphs included, on pools of one page.
        trials = [self._assemble(model, 1, self._context) for model in self._models]
        for index in range(len(trials)):
            self._run_largest_step(trials[index])
        needed = settings.num_kv_blocks or self._pages_for(settings.max_model_len or 1)
        affordable = budget.affordable_pages(self._page_bytes(), needed)
        del trials
        gpu.release_unused_memory()
        self._open_pools(*self._pool_size(affordable))

    def _load_weights(self, context: int) -> None:
        kernels, dtype = self.placement.kernels, getattr(torch, self.placement.weight_dtype)
        for source, model in zip(self._sources, self._models, strict=True):
            positions = min(context, model.context)
            model.load(WeightLoader(source.checkpoint, kernels, dtype, positions, self._group))
            source.checkpoint.refuse_unread()
            if self._settings.kv_cache_dtype == "fp8":
                model.scale_cache(cache_scales(source, model, kernels.device, dtype, positions))

    def _page_shapes(self, model: Model) -> list[tuple[int, ...]]:
        return [spec.page_shape(self._settings.block_size) for spec in model.cache_specs]

    def _page_bytes(self) -> int:
        """Of one page in every layer of every model."""
        numbers = sum(math.prod(shape) for model in self._models for shape in self._page_shapes(model))
        return numbers * self.placement.kernels.cache_dtype.itemsize

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._settings.block_size)

    def _pool_size(self, affordable: int) -> tuple[int, int]:
        """Its pages, and the context that they allow."""
        usable = self.placement.max_num_seqs * self._pages_for(self._context)
        pages = self._group.least(self._settings.num_kv_blocks or max(1, min(affordable, usable)))
        return pages, min(self._context, pages * self._settings.block_size)

    def _open_pools(self, pages: int, context: int) -> None:
        self.models = [self._assemble(model, pages, context) for model in self._models]
        for model in self.models:
            self._warm_up(model, pages)

    def _assemble(self, model: Model, pages: int, context: int) -> LoadedModel:
        placement, shapes = self.placement, self._page_shapes(model)
        kernels, context = placement.kernels, min(context, model.context)
        # Layers whose pages have one shape share a pool, so that a fork copies a page of each at once.
        pools = {shape: kernels.new_cache((count, pages, *shape)) for shape, count in Counter(shapes).items()}
        layers = {shape: iter(pool) for shape, pool in pools.items()}
        forward: Forward = partial(model.forward, cache=[next(layers[shape]) for shape in shapes])
        if placement.accelerate:
            most = placement.max_num_batched_tokens, placement.max_num_seqs, self._pages_for(context)
            forward = kernels.accelerate(forward, BatchLimits(*most))
        runner = Runner(kernels, forward, list(pools.values()), self._settings.block_size, self._group)
        return LoadedModel(self._scheduler(pages), runner, context)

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

    def _warm_up(self, model: LoadedModel, pages: int) -> None:
        """A prefill and a decode, on a scheduler of their own so that no counter or cached page remains."""
        scheduler, length = self._scheduler(pages), min(8, model.context - 1)
        scheduler.add(
            Sequence(
                [0] * length, min(length + 2, model.context), 0, SimpleNamespace(policy=Policy(FILTERED_DRAW))
            )
        )
        model.runner.drain(scheduler)

    def _run_largest_step(self, model: LoadedModel) -> None:
        """The whole token budget, with as many rows as may be penalised and scored. All is in page 0."""
        limits = self.placement
        lengths = _dealt(limits.max_num_batched_tokens, [model.context] * limits.max_num_seqs)
        lengths = tuple(filter(None, lengths))
        penalised = LogitsProcessor(SamplingParams(presence_penalty=1), 0, frozenset(), [], None)
        owner = SimpleNamespace(policy=Policy(FILTERED_DRAW, 0, penalised, logprobs=0))
        step = Step(
            sequences=tuple(Sequence([0], model.context, 0, owner) for _ in lengths),
            starts=(0,) * len(lengths),
            ends=lengths,
            logit_counts=_dealt(limits.max_logit_rows, list(lengths)),
            ids=[0] * sum(lengths),
            page_table=[bytes(4 * self._pages_for(length)) for length in lengths],
            copies=[(0, 0)] * limits.max_num_seqs,
        )
        if sampled := model.runner.launch(step):
            sampled.wait()


def _dealt(total: int, capacities: list[int]) -> tuple[int, ...]:
    """Fills each in turn, until `total` is spent."""
    shares = []
    for capacity in capacities:
        shares.append(min(capacity, total))
        total -= shares[-1]
    return tuple(shares)
