"""From settings to a warm engine."""

import hashlib
from dataclasses import dataclass

import torch

from upwell_engine.devices import Placement, place
from upwell_engine.engine import Engine
from upwell_engine.errors import LoadError
from upwell_engine.generation.job import Intake
from upwell_engine.kernels.interface import BatchLimits
from upwell_engine.messages import EngineInfo
from upwell_engine.model.architecture import Architecture, read_architecture
from upwell_engine.model.checkpoint import Checkpoint
from upwell_engine.model.decoder import Decoder
from upwell_engine.model.files import fetch_checkpoint
from upwell_engine.model.weights import WeightLoader
from upwell_engine.runner import Runner
from upwell_engine.sampling.policy import Policy, draw_record
from upwell_engine.sampling_params import SamplingParams
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.settings import EngineSettings
from upwell_engine.speculation.draft_model import DraftModel, Shadow
from upwell_engine.speculation.ngram import NgramDrafter
from upwell_engine.speculation.speculator import Speculator
from upwell_engine.text.chat import ChatTokenizer


@dataclass(frozen=True)
class Source:
    """A checkpoint that is downloaded and checked, but not yet loaded."""

    model: Architecture
    checkpoint: Checkpoint
    tokenizer: ChatTokenizer

    @classmethod
    def open(cls, name: str, chat_template: str | None = None) -> "Source":
        folder = fetch_checkpoint(name)
        model = read_architecture(folder)
        return cls(model, Checkpoint(folder, model.family.root), ChatTokenizer(folder, chat_template))

    @property
    def stored_dtype(self) -> str:
        return self.checkpoint.dtype_name(f"{self.model.family.tokens}.weight")


def load_engine(settings: EngineSettings) -> Engine:
    source = Source.open(settings.model, settings.chat_template)
    model, tokenizer = source.model, source.tokenizer
    context = settings.max_model_len or model.context
    if context > model.context:
        raise LoadError(f"max_model_len is {context}, but {settings.model} has a context of {model.context}")
    draft = _open_draft(settings, source)
    placement = place(settings, source.stored_dtype)
    pages = settings.num_kv_blocks or _default_pages(model, placement, context, settings.block_size)
    limited_by, warnings = "max_model_len", list(placement.warnings)
    if pages * settings.block_size < context:
        context, limited_by = pages * settings.block_size, "the whole KV pool; see num_kv_blocks"
        warnings.append(
            f"the KV pool holds {context} tokens, less than the model's context; see --num-kv-blocks"
        )

    scheduler, runner = _load_model(source, placement, context, pages, settings.block_size)
    speculator = None
    if draft:
        draft_context = min(context, draft.model.context)
        loaded = _load_model(draft, placement, draft_context, pages, settings.block_size)
        speculator = Speculator(DraftModel(*loaded, draft_context))
    elif settings.speculative:
        speculator = Speculator(NgramDrafter())

    eos_token_ids = model.eos_token_ids | tokenizer.eos_token_ids
    kernels = placement.kernels
    answers_depend_on = (
        source.checkpoint.fingerprint(),
        tokenizer.chat_template,
        (kernels.name, kernels.cache_dtype, placement.weight_dtype, settings.quantization, context),
    )
    info = EngineInfo(
        model=settings.served_model_name or settings.model,
        revision=hashlib.sha256(repr(answers_depend_on).encode()).hexdigest()[:16],
        architecture=model.name,
        device=str(kernels.device),
        kernels=kernels.name,
        dtype=placement.weight_dtype,
        quantization=settings.quantization,
        max_model_len=context,
        max_num_seqs=placement.max_num_seqs,
        vocab_size=model.vocab_size,
        eos_token_ids=sorted(eos_token_ids),
        warnings=warnings,
        fallbacks=[],
    )
    return Engine(
        info,
        Intake(tokenizer, model.vocab_size, eos_token_ids, context, limited_by),
        scheduler,
        runner,
        max_queue_size=settings.max_queue_size,
        plan_ahead=placement.plan_ahead,
        speculator=speculator,
    )


def _open_draft(settings: EngineSettings, target: Source) -> Source | None:
    if settings.speculative is None or settings.speculative == "ngram":
        return None
    draft = Source.open(settings.speculative)
    same_size = draft.model.vocab_size == target.model.vocab_size
    if not same_size or draft.tokenizer.vocabulary() != target.tokenizer.vocabulary():
        raise LoadError(
            f"{settings.speculative} cannot draft for {settings.model}: their vocabularies differ"
        )
    return draft


def _default_pages(model: Architecture, placement: Placement, context: int, page_size: int) -> int:
    page_elements = model.layers * 2 * model.kv_heads * page_size * model.head_dim
    affordable = placement.pool_bytes // (page_elements * placement.kernels.cache_dtype.itemsize)
    return max(1, min(affordable, placement.max_num_seqs * -(-context // page_size)))


def _load_model(
    source: Source, placement: Placement, context: int, pages: int, page_size: int
) -> tuple[Scheduler, Runner]:
    kernels = placement.kernels
    weights = WeightLoader(
        source.checkpoint, source.model, kernels, getattr(torch, placement.weight_dtype)
    ).load()
    decoder = Decoder(source.model, weights, kernels, context, pages, page_size)
    limits = BatchLimits(placement.max_num_batched_tokens, placement.max_num_seqs, -(-context // page_size))
    runner = Runner(kernels, kernels.accelerate(decoder.forward, limits), decoder.cache, page_size)
    _warm_up(Scheduler(pages, page_size, limits.sequences, limits.tokens), runner, context)
    return Scheduler(pages, page_size, limits.sequences, limits.tokens), runner


def _warm_up(scheduler: Scheduler, runner: Runner, context: int) -> None:
    """Runs a prefill and a decode, on a scheduler of their own so that no counter or cached page remains."""
    owner = Shadow(Policy(draw_record(SamplingParams(top_k=50, top_p=0.9), 0)))
    length = min(8, context - 1)
    scheduler.add(Sequence([0] * length, min(length + 2, context), 0, owner))
    runner.drain(scheduler)
