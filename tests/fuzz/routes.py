"""Sends a request as it is, past the checks that a client library would make, and judges the reply."""

import enum
import json
import re

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

SECONDS = 60
FIELDS = {"BOOL": "bool", "UINT8": "uint", "INT32": "int", "INT64": "int64", "UINT64": "uint64"}
FIELDS |= {"FP16": "fp32", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes"}
OUR_CODE = re.compile(r"(?:in ensemble '[^']*', )*([A-Z_]{8,}): ")
# Triton's words for a Python model that raised or died.
BROKEN_MODEL = re.compile(r"Failed to process the request|Stub process|[Ff]ailed to ")
# Triton's HTTP front end gives 500 for JSON that it cannot turn into tensors. No model sees those.
UNREADABLE_JSON = re.compile(
    r"Unable to parse |failed to parse the request JSON|.*attempt to access JSON |parameter key '.*' was not",
    re.DOTALL,
)


class Outcome(enum.Enum):
    ANSWERED = enum.auto()
    REFUSED_BY_MODEL = enum.auto()
    REFUSED_BY_TRITON = enum.auto()
    NOTHING = enum.auto()
    """It ended with no answer and no cause."""


def _refusal(message, is_server_error=False):
    """Streams and /generate carry no true status, so the message must be judged too."""
    if ours := OUR_CODE.match(message):
        assert ours[1] in ("INVALID_ARG", "DEADLINE_EXCEEDED"), message
        assert ours[1] != "INVALID_ARG" or not is_server_error, message
        return Outcome.REFUSED_BY_MODEL
    if "unexpected deadlock" in message:
        return Outcome.NOTHING
    if not UNREADABLE_JSON.match(message):
        assert not is_server_error and not BROKEN_MODEL.search(message), message
    return Outcome.REFUSED_BY_TRITON


def _raw(tensor):
    if tensor.datatype == "BYTES":
        data = b"".join(len(each).to_bytes(4, "little") + each for each in tensor.elements)
    else:
        data = np.array(tensor.elements, triton_to_np_dtype(tensor.datatype)).tobytes()
    return data[: max(0, len(data) - tensor.cut)]


def grpc_message(model, request, typed):
    message = service_pb2.ModelInferRequest(model_name=model, outputs=[{"name": n} for n in request.outputs])
    for tensor in request.tensors:
        added = message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        if typed:
            getattr(added.contents, f"{FIELDS[tensor.datatype]}_contents").extend(tensor.elements)
        else:
            message.raw_input_contents.append(_raw(tensor))
    for name, value in request.parameters.items():
        kind = {bool: "bool", int: "int64", float: "double"}.get(type(value))
        if kind is None or (kind == "int64" and abs(value) >= 2**63):
            kind, value = "string", str(value).encode(errors="replace").decode()
        setattr(message.parameters[name], f"{kind}_param", value)
    return message


def grpc_unary(stub, model, request, typed):
    try:
        stub.ModelInfer(grpc_message(model, request, typed), timeout=SECONDS)
    except grpc.RpcError as error:
        refusals = (
            grpc.StatusCode.INVALID_ARGUMENT,
            grpc.StatusCode.NOT_FOUND,
            grpc.StatusCode.ALREADY_EXISTS,
        )
        return _refusal(error.details(), error.code() not in refusals)
    return Outcome.ANSWERED


def grpc_stream(stub, model, request, typed):
    responses = list(stub.ModelStreamInfer(iter([grpc_message(model, request, typed)]), timeout=SECONDS))
    if not responses:
        return Outcome.NOTHING
    errors = [response.error_message for response in responses if response.error_message]
    return _refusal(errors[0]) if errors else Outcome.ANSWERED


def _json(value):
    """Bytes go in as they are, UTF-8 or not."""
    text = json.dumps(value, ensure_ascii=False, default=lambda data: data.decode(errors="surrogateescape"))
    return text.replace("\ud800", "\\ud800").encode(errors="surrogateescape")


def _judge(response):
    if "Inference-Header-Content-Length" in response.headers and response.status_code == 200:
        return Outcome.ANSWERED
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line]
    if errors := [event["error"] for event in map(json.loads, lines) if "error" in event]:
        return _refusal(errors[0], response.status_code >= 500)
    assert response.status_code == 200, response.text
    return Outcome.ANSWERED if lines else Outcome.NOTHING


def http_infer(http, model, request, binary):
    inputs, tail = [], b""
    for tensor in request.tensors:
        inputs.append({"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape})
        if binary:
            inputs[-1]["parameters"] = {"binary_data_size": len(data := _raw(tensor))}
            tail += data
        else:
            inputs[-1]["data"] = tensor.elements
    outputs = {"outputs": [{"name": name} for name in request.outputs]} if request.outputs else {}
    head = _json({"inputs": inputs, "parameters": request.parameters} | outputs)
    headers = {"Inference-Header-Content-Length": str(len(head))} if binary else {}
    return _judge(http.post(f"/v2/models/{model}/infer", content=head + tail, headers=headers))


def http_generate(http, model, request, stream):
    body = {each.name: each.elements[0] if each.count == 1 else each.elements for each in request.tensors}
    route = "generate_stream" if stream else "generate"
    return _judge(http.post(f"/v2/models/{model}/{route}", content=_json(request.parameters | body)))
