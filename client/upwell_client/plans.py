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
from upwell_client.tensors import to_array, to_raw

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
