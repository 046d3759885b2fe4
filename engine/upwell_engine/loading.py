"""From settings to a warm engine."""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from upwell_engine.checkpoints.adapter_files import fetch_adapter, fetch_model, weights_file
from upwell_engine.checkpoints.adapters import AdapterReader, adapted_source
from upwell_engine.checkpoints.sampling_defaults import sampling_defaults
from upwell_engine.checkpoints.source import Source
from upwell_engine.engine import Engine, Outputs
from upwell_engine.errors import LoadError
from upwell_engine.generation.job import RequestProcessor
from upwell_engine.guard.screen import load_guard
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.models.architecture import Architecture
from upwell_engine.parallel.followers import Followers
from upwell_engine.parallel.group import ALONE
from upwell_engine.runtime.adapters import AdapterLoader, Adapters, Store, naming
from upwell_engine.runtime.devices import device_of, find_gpu, using
from upwell_engine.runtime.image_queue import ImageQueue
from upwell_engine.runtime.image_reader import ImageReader
from upwell_engine.runtime.loader import ModelLoader
from upwell_engine.runtime.memory import GIB
from upwell_engine.runtime.status import EngineInfo
from upwell_engine.settings import EngineSettings
from upwell_engine.speculation.draft_model import DraftModel
from upwell_engine.speculation.ngram import NgramDrafter
from upwell_engine.speculation.speculator import Speculator


class LeadingEngine(Engine):
    """An engine that fails once a rank has died, be it busy or idle."""

    def __init__(self, followers: Followers, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options, on_close=weakref.finalize(self, followers.close))
        self._followers = followers

    def wait(self, timeout: float | None = None) -> bool:
        self._followers.raise_if_dead()
        return super().wait(timeout)

    def step(self) -> Outputs:
        with self._followers.needed():
            return super().step()


def load_engine(settings: EngineSettings, source: Source | None = None) -> Engine:
    """`source` is `settings.model`, if the caller has opened it already."""
    gpu = find_gpu(settings)
    own_adapter = None
    if source is None:
        base, own_adapter = fetch_model(settings.model, settings.revision)
        source = Source.of(replace(settings, model=str(base), revision=None))
    if own_adapter:
        source = adapted_source(source, own_adapter, settings)
    settings = _with_room_for_adapters(settings, own_adapter, gpu)
    model, tokenizer = source.model, source.tokenizer
    short_context = None if settings.max_model_len else model.short_context
    if short_context:
        settings = dataclasses.replace(settings, max_model_len=short_context)
    wanted_context = settings.max_model_len or model.context
    if wanted_context > model.context:
        raise LoadError(
            f"max_model_len is {wanted_context}, but {settings.model} has a context of {model.context}"
        )
    defaults, unusable_defaults = sampling_defaults(settings.generation_config, source.checkpoint)
    guard = load_guard(settings, tokenizer)
    draft = _open_draft(settings, source)
    make_engine: Callable[..., Engine] = Engine
    with using(device_of(gpu)):
        if settings.tensor_parallel_size == 1:
            loaded = ModelLoader(settings, [source, draft] if draft else [source], gpu, ALONE)
            store: Store = loaded.adapters
        else:
            loaded, followers = _lead_ranks(settings, source, gpu)
            make_engine = functools.partial(LeadingEngine, followers)
            store = followers.sharing(loaded.adapters)
    reader = AdapterReader(source, loaded.adapters.shapes, settings.max_lora_rank)
    memory = (settings.lora_memory_gb or 0) * GIB
    adapters = Adapters(
        AdapterLoader(reader.read, store, memory) if settings.enable_lora or not gpu else None
    )

    placement, main = loaded.placement, loaded.models[0]
    limited_by, warnings = "max_model_len", [*placement.warnings, *unusable_defaults]
    warnings += filter(None, (each.model.describe() for each in loaded.models))
    for part, reason in placement.fallbacks.items():
        warnings.append(f"the GPU's {part} failed the self-check and fell back to plain PyTorch: {reason}")
    for each in filter(None, (source, draft)):
        warnings += each.checkpoint.conversions()
    if settings.quantization and source.checkpoint.quantization:
        warnings.append(
            f"{settings.model} is {source.checkpoint.quantization} already, so --quantization rounds only "
            "the matrices that it has in floats"
        )
    if short_context:
        limited_by = f"max_model_len, which --max-model-len can raise to {model.context}"
        warnings.append(
            f"the context is {short_context} tokens. --max-model-len can raise it to {model.context}; "
            "every prompt then gets the LongRoPE factors that the model has for long ones"
        )
    if main.context < min(wanted_context, main.model.context):
        limited_by = "the whole KV pool; see num_kv_blocks"
        remedy = "--gpu-memory-utilization" if gpu and not settings.num_kv_blocks else "--num-kv-blocks"
        warnings.append(
            f"the KV pool holds {main.context} tokens, less than the model's context; see {remedy}"
        )

    speculator = _speculator(settings, loaded, warnings)
    eos_token_ids = model.eos_token_ids | tokenizer.eos_token_ids
    tokenizer.eos_token_ids = set(eos_token_ids)  # A reply's format depends on them.
    kernels, images = placement.kernels, None
    tokenizer.images = loaded.images
    if isinstance(loaded.images, ImageReader):
        size = (
            (4 if gpu else 1) * settings.memory_share
            if settings.image_cache_gb is None
            else settings.image_cache_gb
        )
        images = ImageQueue(loaded.images.encode, loaded.images.row_bytes, int(size * GIB))
    answers_depend_on = (
        source.checkpoint.fingerprint(),
        tokenizer.chat_template,
        defaults,
        guard and guard.fingerprint,
        (gpu is None, kernels.cache_dtype, placement.weight_dtype, settings.quantization, main.context),
        (settings.tensor_parallel_size, gpu and settings.deterministic, sorted(placement.fallbacks)),
        *([] if isinstance(model, Architecture) else [main.model.path, model.remote_code()]),
        *filter(None, [settings.mm_processor_kwargs]),
    )
    info = EngineInfo(
        model=settings.served_model_name or settings.model,
        revision=hashlib.sha256(repr(answers_depend_on).encode()).hexdigest()[:16],
        architecture=model.name,
        path=main.model.path,
        device=str(kernels.device),
        kernels=kernels.name,
        dtype=placement.weight_dtype,
        quantization=source.checkpoint.quantization or settings.quantization,
        max_model_len=main.context,
        max_num_seqs=placement.max_num_seqs,
        max_num_batched_tokens=main.scheduler.paced_budget,
        vocab_size=model.vocab_size,
        eos_token_ids=sorted(eos_token_ids),
        capabilities=tokenizer.prompts.capabilities + ["vision"] * (images is not None),
        warnings=warnings,
        fallbacks=list(placement.fallbacks),
        sampling_defaults=defaults,
    )
    engine = make_engine(
        info,
        RequestProcessor(
            tokenizer, model.vocab_size, eos_token_ids, main.context, limited_by, guard, defaults
        ),
        main.scheduler,
        main.runner,
        max_queue_size=settings.max_queue_size,
        plan_ahead=gpu is not None,
        speculator=speculator,
        adapters=adapters,
        images=images,
    )
    try:
        if own_adapter:
            digest = adapters.load(None, str(own_adapter))
            info.revision = hashlib.sha256((info.revision + digest).encode()).hexdigest()[:16]
        for name, path in (settings.lora_modules or {}).items():
            engine.load_adapter(name, path)
    except BaseException:
        engine.close()
        raise
    return engine


def _with_room_for_adapters(settings: EngineSettings, own: Path | None, gpu: Gpu | None) -> EngineSettings:
    """Also finds those given at start, so that a wrong path does not wait for the model to load."""
    files = [weights_file(own)] if own else []
    for name, path in (settings.lora_modules or {}).items():
        with naming(name):
            files.append(weights_file(fetch_adapter(path)))
    default = min(4096, sum(file.stat().st_size for file in files) / GIB + (1 if gpu else 2))
    is_enabled = settings.enable_lora or bool(files)
    return replace(settings, enable_lora=is_enabled, lora_memory_gb=settings.lora_memory_gb or default)


def _speculator(settings: EngineSettings, loaded: ModelLoader, warnings: list[str]) -> Speculator | None:
    if (settings.speculative or ("ngram" if loaded.is_batch_invariant else "none")).lower() == "none":
        return None
    if not all(model.scheduler.can_rewind for model in loaded.models):
        if settings.speculative:
            warnings.append("speculative decoding is off: a model's own cache cannot take back a wrong draft")
        return None
    _, *drafts = loaded.models
    drafter = (
        DraftModel(drafts[0].scheduler, drafts[0].runner, drafts[0].context) if drafts else NgramDrafter()
    )
    return Speculator(drafter)


def _lead_ranks(settings: EngineSettings, source: Source, gpu: Gpu | None) -> tuple[ModelLoader, Followers]:
    # An impossible split is refused before any process starts.
    source.build(settings.tensor_parallel_size)
    followers = Followers(replace(settings, model=str(source.checkpoint.path), revision=None))
    with followers.needed(LoadError):
        loaded = ModelLoader(settings, [source], gpu, followers.join(device_of(gpu)))
    loaded.models[0].runner.tell_other_ranks = followers.send
    return loaded, followers


def _open_draft(settings: EngineSettings, target: Source) -> Source | None:
    if settings.draft_model is None:
        return None
    if settings.tensor_parallel_size > 1:
        raise LoadError("a draft model cannot go with tensor_parallel_size above 1; speculative ngram can")
    draft = Source.open(settings.draft_model, trust_remote_code=settings.trust_remote_code)
    same_size = draft.model.vocab_size == target.model.vocab_size
    if not same_size or draft.tokenizer.vocabulary() != target.tokenizer.vocabulary():
        raise LoadError(
            f"{settings.speculative} cannot draft for {settings.model}: their vocabularies differ"
        )
    return draft
