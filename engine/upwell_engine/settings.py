"""Engine settings. `upwell serve`'s flags, model.json's keys and `LLM`'s arguments all come from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, Self

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import (
    Options,
    boolean,
    integer,
    json_object,
    number,
    one_of,
    option,
    refusal,
    text,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
IGNORED = ("max_loras", "max_cpu_loras", "lora_dtype", "lora_extra_vocab_size", "fully_sharded_loras")
"""vLLM's ways to hold adapters. Here all are resident, and any number of them share a batch."""


def adapter_name(field: str, value: Any) -> str:
    if not (0 < len(text(field, value)) <= 256 and value.isprintable() and value == value.strip()):
        raise refusal(field, "1 to 256 printable characters, with no space at either end", value)
    return str(value)


def adapter_path(field: str, value: Any) -> str:
    if not (path := text(field, fspath(value) if isinstance(value, PathLike) else value)) or "\0" in path:
        raise refusal(field, "a folder or a Hugging Face name", value)
    return path


def _lora_modules(field: str, value: Any) -> dict[str, str] | None:
    """Paths by name, or vLLM's `NAME=PATH` or `{"name": NAME, "path": PATH}`, or a list of those."""
    paths: dict[str, str] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str) and not item.lstrip().startswith("{"):
            name, equals, path = item.partition("=")
            if not equals:
                raise refusal(field, "NAME=PATH", item)
            given = {name.strip(): path.strip()}
        elif {"name", "path"} <= (given := json_object(field, item)).keys():
            given = {text(f"a name in {field}", given["name"]): given["path"]}
        for name, path in given.items():
            path = adapter_path(f"a path in {field}", path)
            if paths.setdefault(adapter_name(f"a name in {field}", name), path) != path:
                raise InvalidArgument(f"{field} has the name {name!r} twice", field)
    return paths or None


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Options):
    model: str = option(DEFAULT_MODEL, text, "A Hugging Face name, a checkpoint folder or a GGUF file.")
    revision: str | None = option(None, text, "The model's branch, tag or commit on the hub. Default: main.")
    served_model_name: str | None = option(None, text, "The name that clients see. Default: the model's.")
    chat_template: str | None = option(None, text, "A Jinja chat template, or a file that holds one.")
    generation_config: str = option(
        "auto", text, "Sampling defaults: auto (the checkpoint's), none, or a generation_config.json."
    )
    model_impl: str = option(
        "auto",
        one_of("auto", "native", "transformers", "transformers-cache"),
        "Whose code runs the model: auto, native, transformers, or transformers-cache for its own cache too.",
    )
    trust_remote_code: bool = option(False, boolean, "Run the Python code that comes with a checkpoint.")
    device: str = option("auto", text, "auto, cpu, cuda or cuda:N.")
    dtype: str = option(
        "auto",
        one_of("auto", "float32", "float16", "bfloat16"),
        "Weight type: auto (the checkpoint's on a CPU, 16 bits on a GPU), float32, float16 or bfloat16.",
    )
    quantization: str | None = option(
        None, one_of("int8", "int4", "fp8"), "Quantise the weights while loading: int8, int4 or fp8 (GPU)."
    )
    kv_cache_dtype: str = option(
        "auto",
        one_of("auto", "float32", "float16", "bfloat16", "fp8"),
        "KV cache type: auto, float32, float16, bfloat16 or fp8 (GPU).",
    )
    max_model_len: int | None = option(
        None, integer(2), "Most tokens in a prompt plus its reply. Default: the model's context."
    )
    max_num_seqs: int | None = option(
        None, integer(1, 4096), "Most sequences in a batch. Default: 64 on a CPU, 256 on a GPU."
    )
    max_num_batched_tokens: int | None = option(
        None, integer(1, 2**20), "Token budget of one step. Default: from a CPU's speed; 8192 on a GPU."
    )
    max_queue_size: int = option(
        1024, integer(0), "Requests that may wait beyond max_num_seqs before new ones are refused."
    )
    max_answer_tokens: int = option(
        2**20, integer(1), "Most tokens in one served answer, counting every choice and logprob."
    )
    watchdog_timeout: int = option(
        60,
        integer(0, 86400),
        "Seconds that an engine's step, or a model's process, may be stuck. 0 means no limit.",
    )
    block_size: int = option(16, one_of(16, 32, 64, 128), "Tokens in a KV page: 16, 32, 64 or 128.")
    num_kv_blocks: int | None = option(None, integer(1), "Pages in the KV pool. Default: sized from memory.")
    gpu_memory_utilization: float = option(
        0.9, number(0, 1, above=True), "Share of each GPU's memory to use, KV pool included."
    )
    memory_share: float = option(
        1.0,
        number(0, 1, above=True),
        "Share of the engines' memory for this one, where LLMs share a machine.",
    )
    cpu_offload_gb: float = option(
        0.0, number(0, 4096), "GiB of weights, per GPU, to keep in host memory and stream each step."
    )
    tensor_parallel_size: int = option(1, integer(1, 64), "Split the model over this many ranks.")
    enforce_eager: bool = option(False, boolean, "Do not use CUDA graphs.")
    allow_kernel_fallback: bool = option(
        False, boolean, "Start even if a GPU kernel fails its self-check, on a far slower path."
    )
    deterministic: bool = option(
        False, boolean, "Give the same tokens in any batch on a GPU, at a cost in speed."
    )
    guard_file: str | None = option(None, text, "A file of terms and patterns that no reply may contain.")
    guard_action: str | None = option(
        None, one_of("mask", "stop"), "What the guard does at a match: mask (the default) or stop."
    )
    speculative: str | None = option(
        None, text, "Speculative decoding: ngram, none, or a draft model. Default: ngram on a CPU."
    )
    lora_modules: Mapping[str, str] | None = option(
        None, _lora_modules, "A LoRA adapter, as NAME=PATH, where PATH is a folder or a Hugging Face name."
    )
    enable_lora: bool = option(False, boolean, "On a GPU, keep room for adapters that will be added later.")
    max_lora_rank: int = option(512, integer(1, 4096), "The highest rank that an adapter may have.")
    lora_memory_gb: float | None = option(
        None,
        number(0, 4096, above=True),
        "GiB for all adapters. Default: the files of those given at start, plus 2 on a CPU or 1 on a GPU.",
    )

    language_model_only: bool = option(
        False, boolean, "Refuse images. On a GPU, saves the vision tower's memory."
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        None,
        json_object,
        "JSON that replaces settings of the checkpoint's image processor, such as max_pixels.",
    )
    image_cache_gb: float | None = option(
        None, number(0, 4096), "GiB of the host's memory for encoded images. Default: 1 on a CPU, 4 on a GPU."
    )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return super().from_dict({key: value for key, value in values.items() if key not in IGNORED})

    @property
    def draft_model(self) -> str | None:
        return self.speculative if (self.speculative or "").lower() not in ("", "ngram", "none") else None
