"""One TorchServe request: from its body and fields to tensors, and from tensors to its reply.

Triton checks a request against the model's config. Here nothing else does.
"""

import codecs
import contextlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import DataType
from tritonclient.utils import triton_to_np_dtype

from upwell_engine.errors import InvalidArgument
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.torchserve.repository import is_ensemble

BODY_FIELDS = ("body", "data")  # TorchServe's name for a plain body, and its clients' for a form's file.
OUTPUTS = "outputs"


@dataclass(frozen=True)
class Call:
    config: Any
    inputs: Arrays
    outputs: list[str]
    is_single: bool
    """It gave one text or image and not a list, so its reply has no axis of rows."""

    def reply(self, answer: Arrays) -> dict[str, Any]:
        dims = {each.name: list(each.dims) for each in self.config.output}
        reply = {}
        for name in self.outputs:
            array = answer[name]
            if array.dtype == object:
                array = np.frompyfunc(bytes.decode, 1, 1)(array)
            if is_ensemble(self.config) and dims[name] == [1]:
                array = array.reshape(-1)
            reply[name] = array.tolist()[0] if self.is_single else array.tolist()
        return reply


def read_call(entries: list[Any], request: dict[str, Any], content_types: dict[str, str]) -> Call:
    """The names of a request's inputs say which of `entries` it is for."""
    fields = dict(request)
    for name in fields.keys() & BODY_FIELDS:
        fields |= _body_fields(entries, fields.pop(name), content_types[name])
    is_input = any(OUTPUTS in _names(config.input) for config in entries)
    chosen = None if is_input else fields.pop(OUTPUTS, None)
    for config in entries:
        if set(_required(config)) <= fields.keys() <= set(_names(config.input)):
            break
    else:
        given = ", ".join(ascii(name[:40]) for name in list(fields)[:8]) or "no input"
        raise InvalidArgument(
            f"the request has {given}, and this model takes {'; or '.join(map(_usage, entries))}. "
            "Send JSON with Content-Type: application/json"
        )
    outputs = _outputs(config, chosen)
    if is_ensemble(config):
        is_single = not any(isinstance(value, list) for value in fields.values())
        return Call(config, _rows(config, fields), outputs, is_single)
    tensors = {
        each.name: _tensor(config, each, fields[each.name]) for each in config.input if each.name in fields
    }
    return Call(config, tensors, outputs, False)


def _body_fields(entries: list[Any], body: Any, content_type: str) -> dict[str, Any]:
    """A JSON object names its inputs. Any other body is the input of the first model that needs only one."""
    # TorchServe has decoded the body already, unless that failed or is switched off.
    if isinstance(body, bytes | bytearray):
        if not body:
            return {}
        body = bytes(body).removeprefix(codecs.BOM_UTF8)
        if content_type == "application/json" or not is_ensemble(entries[0]):
            try:
                body = json.loads(body)
            except (ValueError, RecursionError) as error:
                raise InvalidArgument(f"the body is not JSON: {error}") from None
        elif not content_type.startswith("text"):
            # `curl -T` and gRPC send no type. A text is not mistaken for JSON unless it names an input.
            with contextlib.suppress(ValueError, RecursionError, AttributeError):
                if (named := json.loads(body)).keys() & {n for each in entries for n in _names(each.input)}:
                    body = named
    if isinstance(body, dict):
        return body
    if isinstance(body, str):
        body = body.removeprefix("\ufeff")
    only = next((names for names in map(_required, entries) if len(names) == 1), BODY_FIELDS)
    return {only[0]: body}


def _rows(config: Any, fields: dict[str, Any]) -> Arrays:
    """Each field is a string, or a list with one for each row. One string stands for every row."""
    counts = {len(value) for value in fields.values() if isinstance(value, list)} or {1}
    if len(counts) > 1:
        raise InvalidArgument(f"the lists in {' and '.join(fields)} must have the same length")
    _check_rows(config, rows := counts.pop())
    arrays = {}
    for name, value in fields.items():
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str | bytes | bytearray) for each in values):
            raise InvalidArgument(f"{name} must be a string, or a list of strings")
        arrays[name] = np.empty((rows, 1), object)
        # The step refuses half a surrogate pair, and names its row.
        arrays[name][:, 0] = [
            each.encode(errors="surrogatepass") if isinstance(each, str) else bytes(each) for each in values
        ]
    return arrays


def _tensor(config: Any, declared: Any, value: Any) -> np.ndarray:
    name, dtype = declared.name, np.dtype(triton_to_np_dtype(type_name(declared)))
    try:
        given = np.array(value if isinstance(value, list | int | float) else None)
    except ValueError:
        raise InvalidArgument(f"{name} must have rows of the same length") from None
    if given.dtype.kind not in "biuf":
        raise InvalidArgument(f"{name} must be a JSON array of {dtype} numbers")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if (np.isfinite(given) & ~np.isfinite(array) if dtype.kind == "f" else array != given).any():
        raise InvalidArgument(f"{name} holds a value that does not fit {dtype}")
    shape = full_shape(config, declared)
    if len(shape) == array.ndim + 1 and list(declared.dims) == [1]:  # A config has no scalars.
        array = array[..., None]
    if len(shape) != array.ndim or any(a not in (-1, b) for a, b in zip(shape, array.shape, strict=True)):
        raise InvalidArgument(f"{name} has the shape {list(given.shape)}, and must have {shape}")
    if config.max_batch_size:
        _check_rows(config, len(array))
    return array


def _check_rows(config: Any, rows: int) -> None:
    if not 1 <= rows <= config.max_batch_size:
        raise InvalidArgument(f"a request holds from 1 to {config.max_batch_size} rows, not {rows}")


def _outputs(config: Any, chosen: Any) -> list[str]:
    names = _names(config.output)
    if isinstance(chosen, bytes | bytearray):
        chosen = chosen.decode(errors="replace")
    if isinstance(chosen, str):
        chosen = chosen.split(",")
    if chosen is not None and not (chosen and isinstance(chosen, list) and all(n in names for n in chosen)):
        raise InvalidArgument(f"{OUTPUTS} must name some of {', '.join(names)}")
    return chosen or names


def type_name(declared: Any) -> str:
    return DataType.Name(declared.data_type).removeprefix("TYPE_")


def full_shape(config: Any, declared: Any) -> list[int]:
    return [-1] * (config.max_batch_size > 0) + list(declared.dims)


def _names(tensors: Any) -> list[str]:
    return [each.name for each in tensors]


def _required(config: Any) -> list[str]:
    return [each.name for each in config.input if not each.optional]


def _usage(config: Any) -> str:
    return ", ".join(each.name + " (optional)" * each.optional for each in config.input)
