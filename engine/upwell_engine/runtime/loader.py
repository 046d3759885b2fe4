"""Puts models on this rank's device, each with a KV pool, warm and ready to run."""

import time
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import torch

from upwell_engine.chat.placeholders import ImageTexts
from upwell_engine.checkpoints.source import Source
from upwell_engine.checkpoints.vision import vision_of
from upwell_engine.kernels.cpu import CpuKernels
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.interface import BatchLimits, Forward
from upwell_engine.models.adapters import AdapterSites
from upwell_engine.models.part import WeightLoader
from upwell_engine.models.protocol import Model
from upwell_engine.parallel.group import Group
from upwell_engine.request import SamplingParams
from upwell_engine.runtime import host
from upwell_engine.runtime.cache_scales import cache_scales
from upwell_engine.runtime.devices import Placement, place_on_cpu, place_on_gpu
from upwell_engine.runtime.image_reader import ImageReader
from upwell_engine.runtime.memory import MemoryBudget
from upwell_engine.runtime.pacing import token_budgets
from upwell_engine.runtime.pools import Layout, PoolPlanner, PoolSizes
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
    layout: Layout
    model: Model


class ModelLoader:
    """Every rank builds one, in step with the others. The first source is the model; a second drafts."""

    placement: Placement
    models: list[LoadedModel]
    adapters: AdapterSites
    """Of the first model."""
    images: ImageTexts
    """An `ImageReader` on rank 0 of a model that reads them."""

    def __init__(
        self, settings: EngineSettings, sources: list[Source], gpu: Gpu | None, group: Group
    ) -> None:
        self._models = [source.build(group.size) for source in sources]
        settings = EngineSettings.from_dict(
            self._models[0].default_settings(gpu is None) | settings.to_dict()
        )
        self._settings, self._sources, self._group = settings, sources, group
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

    @property
    def is_batch_invariant(self) -> bool:
        """On a CPU. Only then may timing decide how tokens are chunked or drafted."""
        return isinstance(self.placement.kernels, CpuKernels) and self._models[0].accelerates

    def _load_on_cpu(self) -> None:
        self.placement = place_on_cpu(self._settings, self._sources[0].stored_dtype, self._group)
        share = CPU_POOL_SHARE * self._settings.memory_share
        pool_bytes = min(CPU_POOL_BYTES, int(host.memory_limit() * share)) // self._group.size
        self._open_images()
        planner = self._plan_pools()
        # However many states the settings call for, pages keep their half.
        states = planner.bytes_of(PoolSizes(0, 0, planner.least().slots))
        sizes, context = self._pool_sizes(planner, max(pool_bytes, pool_bytes // 2 + states))
        self._load_weights(context)
        self._open_pools(sizes, context)
        if self.is_batch_invariant and not self._settings.max_num_batched_tokens:
            self._pace(sizes)

    def _load_on_gpu(self, gpu: Gpu, budget: MemoryBudget) -> None:
        settings, stored_dtype = self._settings, self._sources[0].stored_dtype
        self.placement = place_on_gpu(settings, stored_dtype, self._group, gpu, self._models)
        for source in self._sources:
            source.checkpoint.keeps_fp8 = True
        self._load_weights(self._context)
        gpu.release_unused_memory()
        # The profiling pass: all that serving needs, graphs included, on pools of one page.
        planner = self._plan_pools()
        trials = self._assemble_all(PoolSizes(1, 1, 2), self._context)
        for index in range(len(trials)):
            self._run_largest_step(trials[index])
        self._open_images()
        least = planner.least()
        for_adapters = int((settings.lora_memory_gb or 0) * 2**30) if settings.enable_lora else 0
        pool_bytes = budget.pool_bytes(least.pages, planner.bytes_of(least)) - for_adapters
        if pool_bytes < planner.bytes_of(least):
            raise budget.refusal(f"and lora_memory_gb keeps {settings.lora_memory_gb:.2f} GiB for adapters")
        del trials
        gpu.release_unused_memory()
        self._open_pools(*self._pool_sizes(planner, pool_bytes))

    def _load_weights(self, context: int) -> None:
        kernels, dtype = self.placement.kernels, getattr(torch, self.placement.weight_dtype)
        for source, model in zip(self._sources, self._models, strict=True):
            positions = min(context, model.context)
            model.load(loader := WeightLoader(source.checkpoint, kernels, dtype, positions, self._group))
            if model is self._models[0]:
                self.adapters = loader.adapters
            source.checkpoint.refuse_unread()
            if self._settings.kv_cache_dtype == "fp8":
                model.scale_cache(cache_scales(source, model, kernels.device, dtype, positions))

    def _open_images(self) -> None:
        settings, source, placement = self._settings, self._sources[0], self.placement
        vision = (
            "the server runs with --language-model-only"
            if settings.language_model_only
            else vision_of(source)
        )
        if isinstance(vision, str) or self._group.rank:
            self.images = ImageTexts(vision if isinstance(vision, str) else "")
            return
        device, on_gpu = placement.kernels.device, placement.kernels.device.type == "cuda"
        # Some towers overflow in float16, and most CPUs are slow in bfloat16.
        dtype = torch.bfloat16 if on_gpu and placement.weight_dtype == "bfloat16" else torch.float32
        options = settings.mm_processor_kwargs or {}
        self.images = reader = ImageReader(source.checkpoint.path, vision, options, device, dtype)
        if on_gpu and (failure := reader.warm_up()):
            self.images = ImageTexts(failure)
            placement.warnings.append(f"the model will read only text: {failure}")

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._settings.block_size)

    def _plan_pools(self) -> PoolPlanner:
        kernels, page_size = self.placement.kernels, self._settings.block_size
        self._layouts = [Layout(model, kernels, page_size, self._context) for model in self._models]
        return PoolPlanner(self._layouts, self._settings, self.placement, self._context)

    def _pool_sizes(self, planner: PoolPlanner, memory: int) -> tuple[PoolSizes, int]:
        """With the context that they allow."""
        sizes = planner.sizes(self._group.least(memory))
        return sizes, min(self._context, sizes.pages * self._settings.block_size)

    def _open_pools(self, sizes: PoolSizes, context: int) -> None:
        if states := self._layouts[0].states(sizes):
            self.placement.max_num_seqs = min(self.placement.max_num_seqs, states.places)
        self.models = self._assemble_all(sizes, context)
        for model in self.models:
            self._run_alone(model, sizes, 8, 2)

    def _assemble_all(self, sizes: PoolSizes, context: int) -> list[LoadedModel]:
        pairs = zip(self._models, self._layouts, strict=True)
        return [self._assemble(model, layout, sizes, min(context, model.context)) for model, layout in pairs]

    def _assemble(self, model: Model, layout: Layout, sizes: PoolSizes, context: int) -> LoadedModel:
        placement, caches = self.placement, layout.allocate(sizes)
        kernels, page_size = placement.kernels, self._settings.block_size
        plain = partial(model.forward, cache=caches.layers)
        forward: Forward = plain
        if placement.accelerate and model.accelerates:
            most = placement.max_num_batched_tokens, placement.max_num_seqs, self._pages_for(context)
            has_adapters = self._settings.enable_lora and model is self._models[0]
            limits = BatchLimits(*most, bool(layout.window), layout.has_states, has_adapters)
            forward = kernels.accelerate(forward, limits)
        runner = Runner(kernels, forward, caches.pools, page_size, self._group, caches.window_pools, plain)
        return LoadedModel(self._scheduler(layout, sizes), runner, context, layout, model)

    def _scheduler(self, layout: Layout, sizes: PoolSizes) -> Scheduler:
        limits = self.placement
        return Scheduler(
            sizes.pages,
            self._settings.block_size,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
            limits.max_logit_rows,
            limits.halving_context,
            limits.paced_tokens,
            layout.windows(sizes),
            layout.states(sizes),
        )

    def _pace(self, sizes: PoolSizes) -> None:
        def prefill(tokens: int) -> tuple[int, float]:
            tokens, seconds = self._run_alone(self.models[0], sizes, tokens, 1)
            # Every rank takes the slowest one's time, and so decides the same.
            return tokens, self._group.least(-1 - int(seconds * 1e6)) / -1e6

        placement = self.placement
        budgets = (max(budget, placement.max_num_seqs) for budget in token_budgets(prefill))
        placement.paced_tokens, placement.max_num_batched_tokens = budgets
        self.models = [replace(each, scheduler=self._scheduler(each.layout, sizes)) for each in self.models]

    def _run_alone(self, model: LoadedModel, sizes: PoolSizes, prompt: int, reply: int) -> tuple[int, float]:
        """On a scheduler of its own, so that no counter or cached page remains.

        Returns the prompt's length, which the context may cut, and the seconds taken.
        """
        prompt, vocabulary = min(prompt, model.context - 1), self._models[0].kernel_shapes.vocab_size
        scheduler = self._scheduler(
            model.layout, sizes._replace(pages=min(sizes.pages, self._pages_for(prompt + reply)))
        )
        # The tokens differ, or a mixture of experts would use too few.
        tokens, owner = (
            [index % vocabulary for index in range(prompt)],
            SimpleNamespace(policy=Policy(FILTERED_DRAW)),
        )
        scheduler.add(sequence := Sequence(tokens, min(prompt + reply, model.context), 0, owner))
        started = time.perf_counter()
        model.runner.drain(scheduler)
        scheduler.remove(sequence)
        return prompt, time.perf_counter() - started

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
        # An empty slot takes a step's memory as any other does.
        step.sequences[0].adapter = 0 if self._settings.enable_lora else -1
        if model.layout.window:
            step = replace(step, window_table=step.page_table, window_copies=step.copies)
        if model.layout.has_states:
            writes = [slot for length in lengths for slot in [*[-1] * (length - 1), 0]]
            step = replace(step, state_reads=[-1] * len(lengths), state_writes=writes)
        if sampled := model.runner.launch(step):
            sampled.wait()


def _dealt(total: int, capacities: list[int]) -> tuple[int, ...]:
    """Fills each in turn, until `total` is spent."""
    shares = []
    for capacity in capacities:
        shares.append(min(capacity, total))
        total -= shares[-1]
    return tuple(shares)
