"""Calls that are not streamed, written once for both clients.

A plan yields each exchange that it needs and is sent the decoded reply, or thrown the error.
"""

import json
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from upwell_client import errors
from upwell_client.protocol import AsyncTransport, Codec, Exchange, Transport
from upwell_client.results import Classification, Embeddings
from upwell_client.tensors import to_array, to_raw, utf8

Result = TypeVar("Result")
Plan = Generator[Exchange, Any, Result]
Arrays = dict[str, np.ndarray]

INFO_MODEL = "llm_info"


def run(plan: Plan[Result], transport: Transport, timeout: float | None) -> Result:
    started = time.monotonic()
    try:
        exchange = next(plan)
        while True:
            try:
                reply = transport.call(exchange, _left(timeout, started))
            except errors.UpwellError as error:
                exchange = plan.throw(error)
            else:
                exchange = plan.send(reply)
    except StopIteration as end:
        return end.value


async def run_async(plan: Plan[Result], transport: AsyncTransport, timeout: float | None) -> Result:
    started = time.monotonic()
    try:
        exchange = next(plan)
        while True:
            try:
                reply = await transport.call(exchange, _left(timeout, started))
            except errors.UpwellError as error:
                exchange = plan.throw(error)
            else:
                exchange = plan.send(reply)
    except StopIteration as end:
        return end.value


def _left(timeout: float | None, started: float) -> float | None:
    return None if timeout is None else max(round(timeout - (time.monotonic() - started), 2), 0.001)


def is_ready(codec: Codec, model: str | None) -> Plan[bool]:
    try:
        return (yield codec.ready(model))
    except (errors.Unreachable, errors.UnknownModel, errors.Unavailable, errors.DeadlineExceeded):
        return False


def models(codec: Codec) -> Plan[list[str]]:
    return sorted(set((yield codec.models())))


def metadata(codec: Codec, model: str) -> Plan[dict[str, Any]]:
    return (yield codec.metadata(model))


def info(codec: Codec) -> Plan[dict[str, Any]]:
    outputs = yield from infer(codec, INFO_MODEL, {}, None, None)
    return json.loads(outputs["info"].item())


def infer(
    codec: Codec,
    model: str,
    inputs: Mapping[str, np.ndarray],
    outputs: Sequence[str] | None,
    version: int | None,
) -> Plan[Arrays]:
    raw = [to_raw(name, array) for name, array in inputs.items()]
    wanted = [outputs] if isinstance(outputs, str) else outputs or ()
    reply = yield codec.infer(model, "" if version is None else f"{version:d}", raw, wanted)
    return {tensor.name: to_array(tensor) for tensor in reply}


def classify(codec: Codec, model: str, texts: Sequence[str]) -> Plan[list[Classification]]:
    column = _text_column(texts)
    config = yield codec.config(model)
    if "labels" not in config.parameters:
        raise errors.InvalidArgument(f"{model} is not an exported text classifier, such as NAME_text")
    names = json.loads(config.parameters["labels"])
    labels, rows = yield from _in_batches(
        codec, model, column, config.max_batch_size, "label", "probabilities"
    )
    return [
        Classification(label.decode(), dict(zip(names, row, strict=True)))
        for label, row in zip(labels.flat, rows.tolist(), strict=True)
    ]


def embed(codec: Codec, model: str, texts: Sequence[str]) -> Plan[Embeddings]:
    column = _text_column(texts)
    batch_size = (yield codec.config(model)).max_batch_size if len(column) > 1 else 1
    vectors, counts = yield from _in_batches(codec, model, column, batch_size, "embedding", "num_tokens")
    return Embeddings(vectors, counts.ravel().tolist())


def _text_column(texts: Sequence[str]) -> np.ndarray:
    encoded = [utf8("texts", text) for text in ([texts] if isinstance(texts, str) else texts)]
    if not encoded:
        raise errors.InvalidArgument("texts must hold at least one text")
    return np.array(encoded, dtype=object).reshape(-1, 1)


def _in_batches(
    codec: Codec, model: str, column: np.ndarray, size: int, *outputs: str
) -> Plan[list[np.ndarray]]:
    size = max(size, 1)
    batches = []
    for start in range(0, len(column), size):
        batches.append(
            (yield from infer(codec, model, {"text": column[start : start + size]}, outputs, None))
        )
    return [np.concatenate([batch[name] for batch in batches]) for name in outputs]
