"""Plans for the models that `upwell export` writes: classifiers, embedders and rerankers."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from upwell_client.errors import InvalidArgument
from upwell_client.images import Images, file_bytes, listed
from upwell_client.plans import Arrays, Plan, infer
from upwell_client.protocol import Codec, ModelConfig
from upwell_client.results import Classification, Embeddings, Ranked
from upwell_client.tensors import to_array, to_raw, utf8

Classifiable = Images | Sequence[int] | Sequence[Sequence[int]]

BATCH_BYTES = 8 * 2**20
"""A batch passes through the server's shared memory, so large images go a few at a time."""
STANDARD_PROMPTS = ("query", "document")
"""As in sentence-transformers, a model that has no prompts takes these names, and adds nothing."""


def classify(codec: Codec, model: str, inputs: Classifiable) -> Plan[list[Classification]]:
    config = yield codec.config(model)
    given: Any = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
    if "labels" not in config.parameters or "query" in config.inputs:
        return (yield from _classify_ids(codec, model, config, listed(given)))
    if "image" in config.inputs:
        files = [file_bytes(f"images[{index}]", each) for index, each in enumerate(listed(given))]
        columns = {"image": _column("images", files)}
    else:
        columns = {"text": _column("texts", given)}
    names = json.loads(config.parameters["labels"])
    labels, rows = yield from _in_batches(codec, model, config, columns, "label", "probabilities")
    return [
        Classification.of(label.decode(), names, row)
        for label, row in zip(labels.flat, rows.tolist(), strict=True)
    ]


def embed(
    codec: Codec, model: str, texts: Sequence[str], prompt_name: str | None, truncate: bool
) -> Plan[Embeddings]:
    columns = {"text": _column("texts", texts)}
    config = yield codec.config(model)
    columns |= _prompt(model, config, prompt_name, len(columns["text"]))
    vectors, counts = yield from _in_batches(codec, model, config, columns, "embedding", "num_tokens")
    if not truncate:
        _check_whole(model, config, "text", counts)
    return Embeddings(vectors, counts.ravel().tolist())


def rerank(
    codec: Codec,
    model: str,
    query: str,
    documents: Sequence[str],
    top_n: int | None,
    prompt_name: str | None,
    truncate: bool,
) -> Plan[list[Ranked]]:
    if top_n is not None and not (isinstance(top_n, int | np.integer) and top_n > 0):
        raise InvalidArgument(f"top_n must be a whole number above 0, not {top_n!r:.40}")
    columns = {"document": _column("documents", documents)}
    count = len(columns["document"])
    columns["query"] = _column("query", [query]).repeat(count, 0)
    config = yield codec.config(model)
    if "query" not in config.inputs:
        raise InvalidArgument(f"{model} is not an exported reranker, such as NAME_pair")
    columns |= _prompt(model, config, prompt_name, count)
    scores, logits, counts = yield from _in_batches(
        codec, model, config, columns, "score", "logits", "num_tokens"
    )
    if scores.shape[1] != 1:
        raise InvalidArgument(f"{model} gives {scores.shape[1]} scores for a pair, and ranking needs one")
    if not truncate:
        _check_whole(model, config, "document", counts)
    rows = zip(scores.ravel().tolist(), logits.ravel().tolist(), counts.ravel().tolist(), strict=True)
    ranked = [Ranked(index, *row) for index, row in enumerate(rows)]
    # In float32 a sigmoid gives 1 for many logits.
    return sorted(ranked, key=lambda each: (-each.score, -each.logit))[:top_n]


def takes_token_ids(metadata: dict[str, Any]) -> bool:
    """Whether a model turns one matrix of integers into a row of scores for each of its rows."""
    match metadata:
        case {
            "inputs": [{"datatype": "INT32" | "INT64", "shape": [-1, _]}],
            "outputs": [{"datatype": "FP32" | "FP64", "shape": [-1, int(classes)]}, *_],
        }:
            return classes > 0
    return False


def _classify_ids(
    codec: Codec, model: str, config: ModelConfig, given: list[Any]
) -> Plan[list[Classification]]:
    metadata = yield codec.metadata(model)
    if not takes_token_ids(metadata):
        raise InvalidArgument(
            f"{model} is not an exported text classifier (NAME_text), an image classifier (NAME_image), "
            "or a model of token ids alone"
        )
    (tensor,), output = metadata["inputs"], metadata["outputs"][0]
    rows = [given] if given and isinstance(given[0], int) else given
    by_length: dict[int, list[int]] = {}
    for index, row in enumerate(rows or [[]]):
        if not (isinstance(row, Sequence) and row and all(type(id) is int and 0 <= id < 2**31 for id in row)):
            raise InvalidArgument(f"{model} takes lists of token ids, and input {index} is not one")
        # Padding could change the answer, so only rows of one length share a request.
        by_length.setdefault(len(row), []).append(index)
    results: dict[int, Classification] = {}
    size = max(config.max_batch_size, 1)
    for indices in by_length.values():
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            ids = np.array([rows[index] for index in batch], triton_to_np_dtype(tensor["datatype"]))
            raw, classes = [to_raw(tensor["name"], ids)], output["shape"][1]
            (scored,) = yield codec.infer(model, "", raw, [output["name"]], classes)
            results |= dict(
                zip(batch, map(_from_classes, to_array(scored).reshape(len(batch), -1)), strict=True)
            )
    return [results[index] for index in range(len(rows))]


def _from_classes(spelled: np.ndarray) -> Classification:
    """Triton alone knows the labels of such a model, and tells them as SCORE:INDEX:LABEL."""
    classes = sorted((each.decode().split(":", 2) for each in spelled), key=lambda each: int(each[1]))
    names = [label[0] if label else f"LABEL_{index}" for _, index, *label in classes]
    scores = np.array([float(each[0]) for each in classes])
    # A model may end in a softmax of its own. Triton rounds each score to six places.
    if len(scores) > 1 and not (scores.min() >= 0 and abs(scores.sum() - 1) < 1e-5 + 1e-6 * len(scores)):
        scores = np.exp(scores - np.logaddexp.reduce(scores))
    return Classification.of(names[scores.argmax()], names, scores.tolist())


def _column(name: str, texts: Any) -> np.ndarray:
    encoded = [utf8(name, text) for text in ([texts] if isinstance(texts, str | bytes) else texts)]
    if not encoded:
        raise InvalidArgument(f"{name} must hold at least one {name.removesuffix('s')}")
    return np.array(encoded, dtype=object).reshape(-1, 1)


def _prompt(model: str, config: ModelConfig, name: str | None, rows: int) -> Arrays:
    if name and "prompt_name" in config.inputs:
        return {"prompt_name": _column("prompt_name", [name]).repeat(rows, 0)}
    if name and name not in STANDARD_PROMPTS:
        raise InvalidArgument(f"prompt_name is {name!r:.80}, but {model} has no prompts")
    return {}


def _check_whole(model: str, config: ModelConfig, noun: str, counts: np.ndarray) -> None:
    if not (limit := config.parameters.get("max_tokens")):
        raise InvalidArgument(
            f"truncate cannot be false, as {model} states no limit; export it under a new name"
        )
    if counts.max() >= int(limit):
        raise InvalidArgument(
            f"{noun} {counts.argmax()} reaches the model's limit of {limit} tokens, and truncate is false"
        )


def _in_batches(
    codec: Codec, model: str, config: ModelConfig, columns: Arrays, *outputs: str
) -> Plan[list[np.ndarray]]:
    batches = []
    for rows in _slices(columns, max(config.max_batch_size, 1)):
        try:
            inputs = {name: column[rows] for name, column in columns.items()}
            batches.append((yield from infer(codec, model, inputs, outputs, None)))
        except InvalidArgument as error:
            if not rows.start:
                raise
            raise InvalidArgument(f"counting from input {rows.start}, {error}") from None
    return [np.concatenate([batch[name] for batch in batches]) for name in outputs]


def _slices(columns: Arrays, most: int) -> Iterator[slice]:
    start = size = 0
    for index, row in enumerate(np.hstack(list(columns.values()))):
        size += (own := sum(map(len, row)))
        if index - start == most or (index > start and size > BATCH_BYTES):
            yield slice(start, index)
            start, size = index, own
    yield slice(start, None)
