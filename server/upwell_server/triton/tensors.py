"""Triton's requests and responses as NumPy arrays, and errors as Triton's."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from upwell_engine.errors import EngineError, InvalidArgument, Unavailable
from upwell_engine.options import json_object
from upwell_server.triton.declared import check_declared

Outputs = dict[str, np.ndarray]

MAX_TEXT_BYTES = 8 * 2**20
MAX_ROW_LENGTH = 2**21
"""Turning a tensor into a list holds up every stream of the model, so an absurd one is refused unread."""
LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot hold."""


class Inputs:
    """A copy of one request, which stays valid after `execute` has returned."""

    def __init__(self, request: Any, config: Mapping[str, Any]) -> None:
        self.arrived, self.config = time.monotonic(), config
        self.tensors: dict[str, np.ndarray] = {t.name(): np.array(t.as_numpy()) for t in request.inputs()}
        check_declared(config, self.tensors)
        for name, tensor in self.tensors.items():
            if (length := max(tensor.shape, default=1)) > MAX_ROW_LENGTH:
                raise InvalidArgument(f"{name} may hold at most {MAX_ROW_LENGTH} items a row, not {length}")
        self.requested_outputs: set[str] = set(request.requested_output_names())
        try:
            self._parameters: str = request.parameters()
        except UnicodeDecodeError as error:
            raise InvalidArgument(
                f"the request parameters are not valid UTF-8 at byte {error.start}"
            ) from None

    def parameters(self) -> dict[str, Any]:
        given = json_object("the request parameters", self._parameters or "{}")
        # /generate passes the request's `id` on as a parameter too.
        return {key: value for key, value in given.items() if key != "id" and not key.startswith("triton_")}

    def scalar(self, name: str, row: int = 0) -> Any:
        """The value of a one-element input in one row of the batch, or None if it was left out."""
        if name not in self.tensors:
            return None
        value = self.tensors[name].flat[row]
        if isinstance(value, bytes):
            return decode_text(name, value)
        # By way of its shortest spelling, so that 0.9 does not become 0.899999976.
        return float(str(value)) if isinstance(value, np.floating) else value.item()

    def texts(self, name: str, row: int) -> list[str]:
        return [decode_text(name, value) for value in self.tensors[name][row]] if name in self.tensors else []


def decode_text(name: str, value: bytes) -> str:
    if len(value) > MAX_TEXT_BYTES:
        raise InvalidArgument(f"{name} may hold at most {MAX_TEXT_BYTES} bytes, not {len(value)}")
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{name} is not valid UTF-8 at byte {error.start}") from None


def strings(values: Iterable[str | bytes]) -> np.ndarray:
    return np.array([value.encode() if isinstance(value, str) else value for value in values], dtype=object)


def padded(rows: Sequence[Sequence[Any]], filler: int, dtype: type) -> np.ndarray:
    """At least one column wide, so that no step of an ensemble is handed an empty tensor."""
    table: np.ndarray = np.full((len(rows), max(1, *map(len, rows))), filler, dtype)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table


def finite(logprob: float | None) -> float:
    if logprob is None:
        return 0.0
    return logprob if logprob > -np.inf else LOWEST_LOGPROB


def response(outputs: Outputs, requested: Collection[str]) -> Any:
    # Up to Triton 24.11, dropping an unrequested output frees its array without the GIL.
    tensors = [pb_utils.Tensor(name, array) for name, array in outputs.items() if name in requested]
    return pb_utils.InferenceResponse(tensors)


def error_response(error: EngineError) -> Any:
    # A gRPC stream error carries no code, hence the prefix. Triton has none for overload or a deadline.
    broad = next(
        (kind.code for kind in (InvalidArgument, Unavailable) if isinstance(error, kind)), error.code
    )
    code = getattr(pb_utils.TritonError, broad, pb_utils.TritonError.UNAVAILABLE)
    said = f"{broad}: {error}" + ("" if error.code == broad else f" [{error.code}]")
    message = said.encode(errors="backslashreplace").decode()
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))
