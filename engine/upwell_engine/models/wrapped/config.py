"""What transformers makes of a checkpoint that no family of ours runs, and its loading of the modules."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from upwell_engine.errors import LoadError

GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
CONTEXT_OPTIONS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "model_max_length")
# For a model whose config sets no limit, such as Mamba or one with ALiBi.
UNLIMITED_CONTEXT = 32768


@dataclass(frozen=True)
class WrappedArchitecture:
    name: str
    vocab_size: int
    context: int
    eos_token_ids: frozenset[int]
    folder: Path
    config: Any
    auto_class: Any
    trust_remote_code: bool
    may_use_pages: bool
    lacks: tuple[str, ...]
    """On either path."""
    short_context = None
    """As `Architecture` has it. Here `context` itself ends where LongRoPE changes."""

    @cached_property
    def stored_dtype(self) -> str:
        """That of most of its weights."""
        counts = Counter[str]()
        for path in self.folder.glob("*.safetensors"):
            with suppress(SafetensorError), safe_open(path, "pt") as file:
                for tensor in map(file.get_slice, file.keys()):
                    counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
        return {"F16": "float16", "BF16": "bfloat16"}.get(
            max(counts, key=counts.__getitem__, default=""), "float32"
        )

    def remote_code(self) -> list[bytes]:
        """What may run of the checkpoint's own."""
        return [path.read_bytes() for path in sorted(self.folder.glob("*.py")) if self.trust_remote_code]

    def load_network(self, dtype: torch.dtype) -> tuple[Any, list[str]]:
        """On the host, with the names of the tensors that it left unread."""
        try:
            with quietly():
                network, report = self.auto_class.from_pretrained(
                    self.folder,
                    config=self.config,
                    dtype=dtype,
                    experts_implementation="eager",
                    trust_remote_code=self.trust_remote_code,
                    use_safetensors=True,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                )
        except Exception as error:  # A model's own code may raise anything.
            raise LoadError(f"transformers cannot load {self.folder}: {one_line(error)}") from None
        # transformers fills these with random numbers, and goes on.
        if missing := sorted(report["missing_keys"]):
            raise LoadError(f"{self.folder} lacks the tensor {missing[0]}, which its config calls for")
        for name, stored, implied in sorted(report["mismatched_keys"]):
            raise LoadError(f"the tensor {name} is {list(stored)}, but the config implies {list(implied)}")
        return network.eval().requires_grad_(False), sorted(report["unexpected_keys"])


def read_wrapped(
    folder: Path,
    written: dict[str, Any],
    eos_token_ids: frozenset[int],
    trust_remote_code: bool,
    may_use_pages: bool,
) -> WrappedArchitecture:
    name, auto_class = str(written.get("model_type")), _auto_class(written, trust_remote_code)
    try:
        with quietly():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        text = config.get_text_config(decoder=True)
        vocab_size = text.vocab_size
    except Exception as error:  # transformers' validators raise many kinds.
        raise LoadError(f"{folder / 'config.json'} is not valid: {one_line(error)}") from None
    if config.is_encoder_decoder:
        raise LoadError(f"unsupported architecture {name}: Upwell serves no encoder-decoder models")
    limits: Iterator[int] = (getattr(text, option, 0) or 0 for option in CONTEXT_OPTIONS)
    context, lacks = next((each for each in limits if each > 0), UNLIMITED_CONTEXT), []
    if (short := _short_context(text)) and short < context:
        context, lacks = short, [f"LongRoPE's context beyond {short} tokens"]
    return WrappedArchitecture(
        name=name,
        vocab_size=vocab_size,
        context=context,
        eos_token_ids=eos_token_ids,
        folder=folder,
        config=config,
        auto_class=auto_class,
        trust_remote_code=trust_remote_code,
        may_use_pages=may_use_pages,
        lacks=tuple(lacks),
    )


def _auto_class(written: dict[str, Any], trust_remote_code: bool) -> Any:
    name, classes = str(written.get("model_type")), [str(each) for each in written.get("architectures") or []]
    described = f"{', '.join(classes) or name} (model_type {name})"
    is_remote = "AutoModelForCausalLM" in (written.get("auto_map") or {})
    if is_remote and trust_remote_code:
        return transformers.AutoModelForCausalLM
    for auto_class, shipped in (
        (transformers.AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        (transformers.AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ):
        if name in shipped and all(each.endswith(GENERATING) or each == shipped[name] for each in classes):
            return auto_class
    if is_remote:
        raise LoadError(
            f"{described} needs the Python code that comes with its checkpoint; "
            "read that code, and then run it with --trust-remote-code"
        )
    if name not in CONFIG_MAPPING_NAMES:
        version = transformers.__version__
        raise LoadError(f"unsupported architecture {described}: transformers {version} does not know it")
    raise LoadError(
        f"unsupported architecture {described}; Upwell serves causal language models. "
        "For an embedder or a classifier, use `upwell export`"
    )


def _short_context(config: Any) -> int | None:
    """Past it, LongRoPE turns every earlier token in another way, which outdates any cache.

    Dynamic RoPE does so only past `max_position_embeddings`, where the context ends anyway.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    long = [each for each in kinds if each.get("rope_type") == "longrope"]
    return min((each["original_max_position_embeddings"] for each in long), default=None)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and reports. What matters in them is said in our words."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
