"""Loads a Hugging Face classifier, embedding model, reranker or causal LM for export."""

import importlib.util
import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from upwell_export.errors import ExportError
from upwell_export.image_processors import read_preprocessing, sample_picture
from upwell_export.kinds import detect_task, read_json
from upwell_export.pooling import Pooling, load_pooling
from upwell_export.sentence_config import SentenceConfig, read_sentence_config
from upwell_export.source import MASK, Arrays, Source, Tensor
from upwell_export.tokenizing import (
    PAIR,
    TEXT,
    TOKENIZER_FILES,
    backend_of,
    load_tokenizer,
    named_prompts,
    read_format,
)
from upwell_export.triton_models import POOLING_MASK, Checkpoint

__all__ = ["TOKENIZER_FILES", "load_checkpoint", "next_step", "position_limit"]

AUTO_CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "classify-image": "AutoModelForImageClassification",
    "embed": "AutoModel",
    "generate": "AutoModelForCausalLM",
}
# The head that each task of sentence-transformers' Transformer module loads.
HEADS = {"feature-extraction": "embed", "sequence-classification": "classify", "text-generation": "generate"}
ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}
# Rounding errors are judged on prose, since random ids would drive a model far from its usual range.
PROSE = (
    "The ferry left an hour late, but the crossing was calm and the children loved it.",
    "I wanted to like this film, yet the plot is dull and the acting is worse.",
    "Water expands as it freezes, which is why pipes burst during a long cold night.",
    "Please reset my password, because I cannot sign in to my account from the new laptop.",
    "What a wonderful meal: warm bread, fresh fish and the kindest service in town!",
    "Sales fell by 12 percent in March, and the company closed two of its factories.",
    "She planted beans along the south wall, where the sun stays until the evening.",
)
PROBE_SHAPES = ((1, 1), (1, 5), (3, 33), (7, 14), (1, 130))


class _Encoder(torch.nn.Module):
    def __init__(self, network: Any, names: list[str], pooling: Pooling | None, keeps_states: bool) -> None:
        super().__init__()
        self.network, self.names, self.pooling, self.keeps_states = network, names, pooling, keeps_states

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.names, tensors, strict=True))
        pooled = inputs.pop(POOLING_MASK, None)
        first = self.network(**inputs)[0]
        if self.pooling is None:
            return (first,)
        vectors = self.pooling(first, inputs[MASK], pooled)
        return (first, vectors) if self.keeps_states else (vectors,)


class _Decoder(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        # transformers renamed this argument.
        takes_cache = "cache" in inspect.signature(network.forward).parameters
        self.cache_argument = "cache" if takes_cache else "past_key_values"

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *past = tensors
        # Built without the config, the cache keeps every token, and a sliding window is left to the mask.
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        extra = {self.cache_argument: cache, "use_cache": True}
        logits = self.network(input_ids=ids, attention_mask=mask, position_ids=positions, **extra).logits
        return (logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values)))


def load_checkpoint(model: str, task: Any, max_length: int | None) -> Source:
    _require_loadable(model)
    is_asked, task = bool(task), task or detect_task(model) or _task_of_unnamed(model)
    if task == "classify-image":
        return _load_image_classifier(model)
    is_plain = task in ("classify", "generate")
    sentence = SentenceConfig(model, "", None, {}, {}) if is_plain else read_sentence_config(model)
    head = _reranker_head(sentence) if task == "rerank" else task
    network = _load_network(model, head, sentence.folder)
    config = network.config
    limit = min(filter(None, (position_limit(network), max_length)), default=None)
    vocabulary = network.get_input_embeddings().num_embeddings
    pad = getattr(config, "pad_token_id", None)
    pad = pad if pad is not None and 0 <= pad < vocabulary else 0
    inputs = [Tensor("input_ids", "int64", ["batch", "length"], vocabulary, pad=pad)]
    tokenizer = load_tokenizer(sentence, limit)
    module: torch.nn.Module
    pooling = None
    if task == "generate":
        module = _Decoder(network)
        past = _describe_past(module)
        inputs.append(Tensor(MASK, "int64", ["batch", "total_length"], 2, "ones"))
        inputs += [Tensor("position_ids", "int64", ["batch", "length"], limit, "positions"), *past]
        outputs = ["logits", *(tensor.name.replace("past_key_values", "present") for tensor in past)]
    else:
        inputs.append(Tensor(MASK, "int64", ["batch", "length"], 2, "ones"))
        if getattr(config, "type_vocab_size", 0) > 0:
            inputs.append(
                Tensor("token_type_ids", "int64", ["batch", "length"], config.type_vocab_size, "zeros")
            )
        if head == "embed":
            pooling = load_pooling(sentence, "lasttoken" if _is_causal(config) else "mean")
        elif head == "generate":
            pooling = _score_last_token(network, sentence, tokenizer)
        if pooling and not pooling.include_prompt and named_prompts(sentence):
            inputs.append(Tensor(POOLING_MASK, "int64", ["batch", "length"], 2, "ones"))
        module = _Encoder(network, [tensor.name for tensor in inputs], pooling, task == "embed")
        outputs = ["last_hidden_state", "embedding"] if task == "embed" else ["logits"]

    source = Checkpoint(module.eval(), inputs, outputs, {}, [], task, from_ids=partial(_from_ids, inputs))
    source.tokenizer = backend_of(tokenizer) if tokenizer else None
    source.heads_and_width = _heads_and_width(config)
    if limit:
        source.max_sizes = {str(inputs[1].shape[1]): limit}
    if task == "generate":
        source.axis_sums = {"total_length": ["past_length", "length"]}
    elif tokenizer is None:
        source.notes.append(f"{model} has no fast tokenizer, so there is no text ensemble.")
    _add_probes(source, limit)
    if head == "classify":
        source.labels, source.activation = _labels(config), _activation(config)
    if tokenizer and task in ("embed", "rerank"):
        source.prompts = named_prompts(sentence)
        row = TEXT if task == "embed" else PAIR
        try:
            source.format = read_format(sentence, tokenizer, row, not pooling or pooling.include_prompt)
        except ExportError as error:
            # A reward model has one label too, and a template that knows only a chat's roles.
            if is_asked or head != "classify" or sentence.modules is not None:
                raise
            source.notes.append(f"There is no pair ensemble. {error}")
    if task == "rerank":
        count = source.run(source.example)["logits"].shape[1]
        source.pair_activation = _pair_activation(sentence, config, count)
    return source


def _require_loadable(model: str) -> None:
    is_gguf = model.lower().endswith(".gguf")
    config = {} if is_gguf else read_json(model, "config.json") or {}
    if is_gguf or "quantization_config" in config:
        raise ExportError(f"{model} is quantised. Export its float original, or use `upwell serve {model}`.")
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ExportError(
            f"{model} needs Python code of its own (trust_remote_code), which is never run. "
            "If you trust it, wrap it in a module and export file.py:factory."
        )


def _read_config(model: str, folder: str = "") -> Any:
    return transformers.AutoConfig.from_pretrained(model, subfolder=folder, trust_remote_code=False)


def _task_of_unnamed(model: str) -> str:
    config = read_json(model, "config.json")
    if not config.get("architectures") and "vocab_size" in config:
        return "embed"
    architecture = (config.get("architectures") or [f"{config.get('architecture', 'model')} with no head"])[0]
    raise ExportError(
        f"{model} is a {architecture}, not a text or image classifier, a text embedder, a reranker or a "
        "causal LM. Name one of those with --task, or wrap it in a module and export file.py:factory. "
        "For a chat model, use `upwell serve`."
    )


def _is_causal(config: Any) -> bool:
    return (config.architectures or [""])[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)


def _reranker_head(sentence: SentenceConfig) -> str:
    if sentence.library.get("model_type") != "CrossEncoder":
        return "generate" if _is_causal(_read_config(sentence.model)) else "classify"
    task = sentence.settings.get("transformer_task", "feature-extraction")
    if task not in HEADS or (HEADS[task] == "classify" and sentence.modules):
        raise ExportError(f"{sentence.model} is a {task} model with modules that cannot be exported.")
    return HEADS[task]


def _score_last_token(network: Any, sentence: SentenceConfig, tokenizer: Any) -> Pooling:
    """A causal LM reranks by how much likelier "yes" is than "no". Its head needs only those rows."""
    if sentence.modules:
        (kind, folder), *others = sentence.modules
        if kind != "LogitScore" or others:
            raise ExportError(f"{sentence.model} has modules beside LogitScore, which cannot be exported.")
        config = read_json(sentence.model, folder, "config.json")
        ids = [config[key] for key in ("true_token_id", "false_token_id") if config.get(key) is not None]
    else:
        ids = [tokenizer and tokenizer.backend_tokenizer.token_to_id(word) for word in ("yes", "no")]
        if None in ids:
            raise ExportError(f"{sentence.model} has no tokens for yes and no, by which a causal LM reranks.")
    head = network.get_output_embeddings()
    for name, weights in list(head.named_parameters()):
        setattr(head, name, torch.nn.Parameter(weights[ids]))
    difference = torch.nn.Linear(len(ids), 1, bias=False)
    difference.weight = torch.nn.Parameter(torch.tensor([[1.0, -1.0][: len(ids)]]))
    return Pooling(["lasttoken"], [difference])


def _pair_activation(sentence: SentenceConfig, config: Any, labels: int) -> str:
    named = (
        sentence.library.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or ("torch.nn.Sigmoid" if labels == 1 else "torch.nn.Identity")
    )
    if not named.startswith("torch.") or (kind := named.rpartition(".")[2]) not in ACTIVATIONS:
        raise ExportError(f"{sentence.model} scores with the activation {named}, which cannot be exported.")
    return ACTIVATIONS[kind]


def _load_image_classifier(model: str) -> Source:
    is_timm = "pretrained_cfg" in (read_json(model, "config.json") or {})
    if is_timm and not importlib.util.find_spec("timm"):
        raise ExportError(f'{model} is a timm model. To export it, run: pip install "upwell[timm]"')
    network = _load_network(model, "classify-image")
    # With torchvision installed, the default would resize by other arithmetic than the server's.
    processor = transformers.AutoImageProcessor.from_pretrained(
        model, trust_remote_code=False, **{} if is_timm else {"backend": "pil"}
    )
    plan = read_preprocessing(model, processor)
    pixels = np.stack([plan.apply(sample_picture(seed)) for seed in range(6)])
    example, *probes = ({"pixel_values": rows} for rows in np.split(pixels, [2, 3]))
    inputs = [Tensor("pixel_values", "float32", ["batch", *pixels.shape[1:]])]
    module = _Encoder(network, ["pixel_values"], None, keeps_states=False).eval()
    source = Checkpoint(module, inputs, ["logits"], example, probes, "classify-image", preprocessing=plan)
    source.labels, source.activation = _labels(network.config), _activation(network.config)
    source.heads_and_width = _heads_and_width(network.config)
    return source


def _load_network(model: str, task: str, folder: str = "") -> Any:
    config = _read_config(model, folder)
    is_t5 = task == "embed" and config.model_type.endswith("t5")  # Only its encoder embeds.
    loader = transformers.AutoModelForTextEncoding if is_t5 else getattr(transformers, AUTO_CLASSES[task])
    # Eager attention is the form that ONNX Runtime's fusions recognise.
    network, loading = loader.from_pretrained(
        model,
        subfolder=folder,
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    missing = sorted(key for key in loading["missing_keys"] if task != "embed" or "pooler" not in key)
    if missing:
        raise ExportError(
            f"{model} lacks weights that the task {task} needs, such as {missing[0]}. "
            "Leave --task out to export it as the kind that it is. For a chat model, use `upwell serve`."
        )
    if task != "classify-image" and network.main_input_name != "input_ids":
        raise ExportError(f"{model} takes {network.main_input_name}, and the task {task} is for text.")
    network.config.use_cache = False
    return network


def _heads_and_width(config: Any) -> tuple[int, int]:
    heads, width = getattr(config, "num_attention_heads", 0), getattr(config, "hidden_size", 0)
    # A vision model in stages has a list of heads.
    return (heads, width) if isinstance(heads, int) and isinstance(width, int) else (0, 0)


def _labels(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def position_limit(network: Any) -> int | None:
    limit = getattr(network.config, "max_position_embeddings", None)
    if limit is None or limit <= 0:
        return None
    # RoBERTa and its kin count positions from just past the padding id.
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    offset = getattr(table, "padding_idx", None)
    return limit if offset is None else limit - offset - 1


def _activation(config: Any) -> str:
    if config.problem_type == "regression":
        return "none"
    is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_independent else "softmax"


def _describe_past(decoder: torch.nn.Module) -> list[Tensor]:
    zero = torch.zeros(1, 1, dtype=torch.long)
    with torch.no_grad():
        _, *present = decoder(zero, zero + 1, zero)
    return [
        Tensor(
            f"past_key_values.{index // 2}.{('key', 'value')[index % 2]}",
            "float32",
            ["batch", tensor.shape[1], "past_length", tensor.shape[3]],
            default="empty",
        )
        for index, tensor in enumerate(present)
    ]


def _from_ids(inputs: list[Tensor], rows: list[list[int]], pad_left: bool = False) -> Arrays:
    ids = np.full((len(rows), max(map(len, rows))), inputs[0].pad, np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        span = slice(-len(row), None) if pad_left else slice(len(row))
        ids[index, span], mask[index, span] = row, 1
    known = {
        "input_ids": ids,
        MASK: mask,
        POOLING_MASK: mask.copy(),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0),
    }
    for tensor in inputs:
        if tensor.default == "empty":
            known[tensor.name] = np.zeros(
                (len(rows), int(tensor.shape[1]), 0, int(tensor.shape[3])), "float32"
            )
    return {tensor.name: known[tensor.name] for tensor in inputs}


def next_step(inputs: Arrays, outputs: Arrays, ids: np.ndarray) -> Arrays:
    """A causal LM's inputs for `ids`, which follow the tokens of the step before."""
    mask = np.concatenate([inputs[MASK], np.ones_like(ids)], axis=1)
    past = {name.replace("present", "past_key_values"): outputs[name] for name in outputs if name != "logits"}
    positions = mask.cumsum(axis=1)[:, -ids.shape[1] :] - 1
    return {"input_ids": ids, MASK: mask, "position_ids": positions, **past}


def _add_probes(source: Source, limit: int | None) -> None:
    random = np.random.default_rng(0)
    room = max(1, (limit or 2**16) - (4 if source.task == "generate" else 0))

    def tokens(start: int, length: int) -> list[int]:
        if source.tokenizer is None:
            return random.integers(source.inputs[0].bound or 1, size=length).tolist()
        encoding = source.tokenizer.encode(" ".join((PROSE * 3)[start:]), add_special_tokens=False)
        encoding.truncate(max(0, length - source.tokenizer.num_special_tokens_to_add(False)))
        return source.tokenizer.post_process(encoding).ids[:length]

    def batch(rows: int, length: int, pad_left: bool = False) -> Arrays:
        length = min(length, room)
        ragged = [tokens(row, length - row * length // (2 * rows)) for row in range(rows)]
        return _from_ids(source.inputs, ragged, pad_left)

    source.example = batch(2, 8)
    source.probes = [batch(*shape) for shape in PROBE_SHAPES] + [batch(2, 11, pad_left=True)]
    if source.task == "generate":
        # A trace with an empty past would leave the past out of the graph.
        steps = [(source.example, 3), (source.probes[-1], 1), (batch(3, 9, pad_left=True), 4)]
        source.example, *continued = (
            next_step(first, source.run(first), np.array([tokens(1, count)] * len(first[MASK])))
            for first, count in steps
        )
        source.probes += continued
    if "token_type_ids" in source.example:
        source.probes[2]["token_type_ids"][:, 20:] = (source.inputs[2].bound or 1) - 1
    if POOLING_MASK in source.example:
        source.probes[2][POOLING_MASK][:, :3] = 0
