"""Loads a Hugging Face sequence classifier, embedding model or causal LM for export."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from upwell_export.errors import ExportError
from upwell_export.pooling import find_file, load_pooling, read_json
from upwell_export.source import MASK, Arrays, Source, Tensor

AUTO_CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "embed": "AutoModel",
    "generate": "AutoModelForCausalLM",
}
TASK_OF_SUFFIX = {
    "ForSequenceClassification": "classify",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "ForMaskedLM": "embed",
    "ForPreTraining": "embed",
    "Model": "embed",
}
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
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
PROBE_SHAPES = ((1, 1), (1, 5), (3, 33), (7, 14), (1, 130))


class _Encoder(torch.nn.Module):
    def __init__(self, network: Any, names: list[str], pooling: torch.nn.Module | None) -> None:
        super().__init__()
        self.network, self.names, self.pooling = network, names, pooling

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.names, tensors, strict=True))
        first = self.network(**inputs)[0]
        return (first,) if self.pooling is None else (first, self.pooling(first, inputs[MASK]))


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
    if model.lower().endswith(".gguf") or "quantization_config" in (read_json(model, "config.json") or {}):
        raise ExportError(f"{model} is quantised. Export its float original, or use `upwell serve {model}`.")
    task = task or _detect_task(model)
    network = _load_network(model, task)
    config = network.config
    limit = min(filter(None, (position_limit(network), max_length)), default=None)
    vocabulary = network.get_input_embeddings().num_embeddings
    pad = getattr(config, "pad_token_id", None)
    pad = pad if pad is not None and 0 <= pad < vocabulary else 0
    inputs = [Tensor("input_ids", "int64", ["batch", "length"], vocabulary, pad=pad)]
    module: torch.nn.Module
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
        pooling = load_pooling(model) if task == "embed" else None
        module = _Encoder(network, [tensor.name for tensor in inputs], pooling)
        outputs = ["last_hidden_state", "embedding"] if task == "embed" else ["logits"]

    source = Source(module.eval(), inputs, outputs, {}, [], task, from_ids=partial(_from_ids, inputs))
    source.tokenizer = _load_tokenizer(model, limit)
    source.heads_and_width = getattr(config, "num_attention_heads", 0), getattr(config, "hidden_size", 0)
    if limit:
        source.max_sizes = {str(inputs[1].shape[1]): limit}
    if task == "generate":
        source.axis_sums = {"total_length": ["past_length", "length"]}
    elif source.tokenizer is None:
        source.notes.append(f"{model} has no fast tokenizer, so there is no text ensemble.")
    if task == "classify":
        source.labels = [str(config.id2label[index]) for index in range(config.num_labels)]
        source.activation = _activation(config)
    _add_probes(source, limit)
    return source


def _detect_task(model: str) -> str:
    config = transformers.AutoConfig.from_pretrained(model)
    architecture = (config.architectures or ["Model"])[0]
    task = next((task for suffix, task in TASK_OF_SUFFIX.items() if architecture.endswith(suffix)), None)
    if task != "classify" and find_file(model, "modules.json"):
        return "embed"
    if task is None:
        raise ExportError(
            f"{model} is a {architecture}, not a sequence classifier, an embedding model or a causal LM. "
            "Name one of those with --task, or wrap it in a module and export file.py:factory. "
            "For a chat model, use `upwell serve`."
        )
    return task


def _load_network(model: str, task: str) -> Any:
    # Eager attention is the form that ONNX Runtime's fusions recognise.
    network, loading = getattr(transformers, AUTO_CLASSES[task]).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = sorted(key for key in loading["missing_keys"] if task != "embed" or "pooler" not in key)
    if missing:
        raise ExportError(
            f"{model} lacks weights that the task {task} needs, such as {missing[0]}. "
            "Leave --task out to export it as the kind that it is. For a chat model, use `upwell serve`."
        )
    network.config.use_cache = False
    return network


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


def _load_tokenizer(model: str, limit: int | None) -> tokenizers.Tokenizer | None:
    """The checkpoint's tokenizer, set to truncate at its own maximum length and never to pad."""
    # Without any of these, transformers makes up a tokenizer that knows no words.
    if not any(find_file(model, name) for name in TOKENIZER_FILES):
        return None
    loaded = transformers.AutoTokenizer.from_pretrained(model)
    if not hasattr(loaded, "backend_tokenizer"):
        return None
    tokenizer = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    sentence = read_json(model, "sentence_bert_config.json") or {}
    own_limit = sentence.get("max_seq_length") or loaded.model_max_length
    tokenizer.no_padding()
    # A tokenizer with no limit reports an enormous one.
    tokenizer.enable_truncation(min(own_limit, limit or 2**16), direction=loaded.truncation_side)
    if sentence.get("do_lower_case"):
        steps = [tokenizers.normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
    return tokenizer


def _from_ids(inputs: list[Tensor], rows: list[list[int]], pad_left: bool = False) -> Arrays:
    ids = np.full((len(rows), max(map(len, rows))), inputs[0].pad, np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        span = slice(-len(row), None) if pad_left else slice(len(row))
        ids[index, span], mask[index, span] = row, 1
    known = {
        "input_ids": ids,
        MASK: mask,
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
    elif "token_type_ids" in source.example:
        source.probes[2]["token_type_ids"][:, 20:] = (source.inputs[2].bound or 1) - 1
