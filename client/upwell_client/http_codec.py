"""Triton's HTTP protocol: KServe's routes, the binary tensor extension and server-sent events."""

import json
import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote

from upwell_client import errors
from upwell_client.protocol import Exchange, Inputs, ModelConfig, Outputs
from upwell_client.tensors import RawTensor

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_BY_STATUS: dict[int, type[errors.UpwellError]] = {
    HTTPStatus.BAD_REQUEST: errors.InvalidArgument,
    HTTPStatus.NOT_FOUND: errors.UnknownModel,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: errors.InvalidArgument,
    HTTPStatus.NOT_IMPLEMENTED: errors.InvalidArgument,
    HTTPStatus.SERVICE_UNAVAILABLE: errors.Unavailable,
}
# What Triton, or the gateway, says of a route that it lacks.
_NO_ROUTE = re.compile(r"(?:[A-Z]+ /\S*: )?Not Found")


class Request(NamedTuple):
    method: str
    url: str
    body: bytes | None = None
    headers: dict[str, str] | None = None


class Reply(NamedTuple):
    status: int
    body: bytes
    json_length: str | None = None


class EventSplitter:
    """Cuts a stream of bytes into the payloads of its `data:` lines."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        self._unfinished.append(received)
        if b"\n" not in received:
            return []
        *lines, rest = b"".join(self._unfinished).split(b"\n")
        self._unfinished = [rest]
        return [line[5:] for line in lines if line.startswith(b"data:")]


class HttpCodec:
    must_stream_to_cancel = True

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    def generate(self, model: str, inputs: Inputs) -> Exchange:
        body = json.dumps(inputs, ensure_ascii=False).encode()
        return Exchange(Request("POST", f"{self._model_url(model)}/generate_stream", body), _read_event)

    def infer(
        self, model: str, version: str, inputs: list[RawTensor], outputs: Sequence[str], classes: int = 0
    ) -> Exchange:
        description: dict[str, Any] = {
            "inputs": [
                {
                    "name": name,
                    "datatype": kind,
                    "shape": shape,
                    "parameters": {"binary_data_size": len(data)},
                }
                for name, kind, shape, data in inputs
            ],
            "parameters": {"binary_data_output": True},
        }
        if outputs:
            wanted = {"binary_data": True} | ({"classification": classes} if classes else {})
            description["outputs"] = [{"name": name, "parameters": wanted} for name in outputs]
        head = json.dumps(description).encode()
        body = b"".join([head, *(tensor.data for tensor in inputs)])
        url = f"{self._model_url(model, version)}/infer"
        return Exchange(Request("POST", url, body, {JSON_LENGTH_HEADER: str(len(head))}), self._read_tensors)

    def ready(self, model: str | None) -> Exchange:
        url = f"{self._url}/v2/health" if model is None else self._model_url(model)
        return Exchange(Request("GET", f"{url}/ready"), lambda reply: reply.status == HTTPStatus.OK)

    def models(self) -> Exchange:
        request = Request("POST", f"{self._url}/v2/repository/index", b'{"ready": true}')
        return Exchange(request, lambda reply: [model["name"] for model in self._read_json(reply)])

    def metadata(self, model: str) -> Exchange:
        return Exchange(Request("GET", self._model_url(model)), self._read_json)

    def config(self, model: str) -> Exchange:
        def read(reply: Reply) -> ModelConfig:
            config = self._read_json(reply)
            parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
            return ModelConfig(
                config["max_batch_size"], parameters, [each["name"] for each in config["input"]]
            )

        return Exchange(Request("GET", f"{self._model_url(model)}/config"), read)

    def refusal(self, reply: Reply) -> errors.UpwellError:
        try:
            message = json.loads(reply.body.removeprefix(b"data:").decode(errors="replace"))["error"]
        except (ValueError, TypeError, KeyError):
            message = None
        if not isinstance(message, str) or _NO_ROUTE.fullmatch(message):
            return errors.Unreachable(
                f"{self._url} is not Triton's HTTP port, which is 8000 by default (status {reply.status})"
            )
        return errors.error_from(message, _BY_STATUS.get(reply.status, errors.InternalError))

    def _model_url(self, model: str, version: str = "") -> str:
        # Triton decodes the path before it routes, so such a name would reach another route.
        if model in ("", ".", "..") or "/" in model:
            raise errors.UnknownModel(f"{model!r} cannot be the name of a Triton model")
        url = f"{self._url}/v2/models/{quote(model, safe='')}"
        return f"{url}/versions/{version}" if version else url

    def _read_json(self, reply: Reply) -> Any:
        if reply.status != HTTPStatus.OK:
            raise self.refusal(reply)
        try:
            return json.loads(reply.body[: int(reply.json_length or len(reply.body))])
        except ValueError:
            raise self.refusal(reply) from None

    def _read_tensors(self, reply: Reply) -> list[RawTensor]:
        tensors, end = [], int(reply.json_length or 0)
        for output in self._read_json(reply)["outputs"]:
            start, end = end, end + output["parameters"]["binary_data_size"]
            tensors.append(
                RawTensor(output["name"], output["datatype"], output["shape"], reply.body[start:end])
            )
        return tensors


def _read_event(payload: bytes) -> Outputs:
    event = json.loads(payload.decode(errors="replace"))
    if "error" in event:
        raise errors.error_from(event["error"])
    # Triton writes a tensor of one element as a scalar.
    return {name: value if type(value) is list else [value] for name, value in event.items()}
