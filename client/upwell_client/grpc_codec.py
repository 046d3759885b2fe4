"""Triton's gRPC protocol, on the messages that tritonclient ships."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from tritonclient.grpc import service_pb2 as messages

from upwell_client.errors import error_from
from upwell_client.protocol import Exchange, Inputs, ModelConfig, Outputs
from upwell_client.tensors import RawTensor, join_strings, split_strings, to_array

_STRUCT_CODES = {"INT32": "i", "UINT32": "I", "FP32": "f"}


class Request(NamedTuple):
    method: str
    message: Any


class GrpcCodec:
    must_stream_to_cancel = False

    def generate(self, model: str, inputs: Inputs) -> Exchange:
        message = _infer_request(model, "", [_pack(name, value) for name, value in inputs.items()], ())
        return Exchange(Request("ModelStreamInfer", message), _read_stream_response)

    def infer(
        self, model: str, version: str, inputs: list[RawTensor], outputs: Sequence[str], classes: int = 0
    ) -> Exchange:
        message = _infer_request(model, version, inputs, outputs)
        for output in message.outputs if classes else ():
            output.parameters["classification"].int64_param = classes
        return Exchange(Request("ModelInfer", message), _read_tensors)

    def ready(self, model: str | None) -> Exchange:
        if model is None:
            return Exchange(Request("ServerReady", messages.ServerReadyRequest()), lambda reply: reply.ready)
        return Exchange(
            Request("ModelReady", messages.ModelReadyRequest(name=model)), lambda reply: reply.ready
        )

    def models(self) -> Exchange:
        request = Request("RepositoryIndex", messages.RepositoryIndexRequest(ready=True))
        return Exchange(request, lambda reply: [model.name for model in reply.models])

    def metadata(self, model: str) -> Exchange:
        return Exchange(Request("ModelMetadata", messages.ModelMetadataRequest(name=model)), _read_metadata)

    def config(self, model: str) -> Exchange:
        def read(reply: Any) -> ModelConfig:
            parameters = {key: value.string_value for key, value in reply.config.parameters.items()}
            return ModelConfig(
                reply.config.max_batch_size, parameters, [each.name for each in reply.config.input]
            )

        return Exchange(Request("ModelConfig", messages.ModelConfigRequest(name=model)), read)


def _pack(name: str, value: str | bool | list[Any]) -> RawTensor:
    if isinstance(value, bool):
        return RawTensor(name, "BOOL", (1,), bytes([value]))
    strings = [value] if isinstance(value, str) else value
    if strings and isinstance(strings[0], str):
        return RawTensor(name, "BYTES", (len(strings),), join_strings(each.encode() for each in strings))
    return RawTensor(name, "INT32", (len(value),), struct.pack(f"<{len(value)}i", *value))


def _infer_request(model: str, version: str, inputs: list[RawTensor], outputs: Sequence[str]) -> Any:
    request = messages.ModelInferRequest(model_name=model, model_version=version)
    for name, datatype, shape, data in inputs:
        request.inputs.add(name=name, datatype=datatype, shape=shape)
        request.raw_input_contents.append(data)
    for name in outputs:
        request.outputs.add(name=name)
    return request


def _read_tensors(response: Any) -> list[RawTensor]:
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return [RawTensor(output.name, output.datatype, tuple(output.shape), data) for output, data in pairs]


def _read_stream_response(message: Any) -> Outputs:
    """This runs for every token, so the usual types do not go through NumPy."""
    if message.error_message:
        raise error_from(message.error_message)
    response = message.infer_response
    outputs: Outputs = {}
    for output, data in zip(response.outputs, response.raw_output_contents, strict=True):
        name, datatype = output.name, output.datatype
        if datatype == "BYTES":
            outputs[name] = [string.decode(errors="replace") for string in split_strings(data)]
        elif code := _STRUCT_CODES.get(datatype):
            outputs[name] = list(struct.unpack(f"<{len(data) // 4}{code}", data))
        else:
            outputs[name] = to_array(RawTensor(name, datatype, (-1,), data)).tolist()
    return outputs


def _read_metadata(reply: Any) -> dict[str, Any]:
    def describe(tensors: Any) -> list[dict[str, Any]]:
        return [{"name": item.name, "datatype": item.datatype, "shape": list(item.shape)} for item in tensors]

    return {
        "name": reply.name,
        "versions": list(reply.versions),
        "platform": reply.platform,
        "inputs": describe(reply.inputs),
        "outputs": describe(reply.outputs),
    }
