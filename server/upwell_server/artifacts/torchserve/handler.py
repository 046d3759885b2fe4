"""The handler of every exported `.mar`. Stored archives import this class: never move it."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from upwell_engine.errors import EngineError, InvalidArgument, Unavailable, as_engine_error
from upwell_server.artifacts.torchserve.calls import Call, full_shape, read_call, type_name
from upwell_server.artifacts.torchserve.repository import Repository

# TorchServe does not tell a worker its max_response_size. This is the default.
MAX_RESPONSE_BYTES = 6_553_500

Reply = dict[str, Any] | EngineError


class Handler:
    def initialize(self, context: Any) -> None:
        properties, name = context.system_properties, context.manifest["model"]["modelName"]
        self._repository = Repository(Path(properties["model_dir"], "models"), name, properties["gpu_id"])
        self._max_bytes = int(os.environ.get("TS_MAX_RESPONSE_SIZE", MAX_RESPONSE_BYTES))

    def handle(self, requests: list[dict[str, Any]], context: Any) -> list[bytes]:
        """An exception would fail the whole batch, so each request gets a status of its own."""
        replies: dict[int, Reply] = {}
        calls: dict[str, dict[int, Call]] = {}
        for index, request in enumerate(requests):
            try:
                if context.get_request_header(index, "describe") == "True":
                    replies[index] = self._describe()
                    continue
                call = read_call(self._repository.entries, request, _content_types(context, index, request))
                calls.setdefault(call.config.name, {})[index] = call
            except Exception as error:
                replies[index] = as_engine_error(error)
        for model, batch in calls.items():
            replies |= zip(batch, self._answer(model, list(batch.values())), strict=True)
        return [self._encode(replies[index], context, index) for index in range(len(requests))]

    def _answer(self, model: str, calls: list[Call]) -> list[Reply]:
        wanted = {name for call in calls for name in call.outputs}
        answers = self._repository.answer(model, [call.inputs for call in calls], wanted)
        return [
            answer if isinstance(answer, EngineError) else call.reply(answer)
            for call, answer in zip(calls, answers, strict=True)
        ]

    def _encode(self, reply: Reply, context: Any, index: int) -> bytes:
        context.set_response_content_type(index, "application/json")
        if not isinstance(reply, EngineError):
            # Given a longer one, TorchServe kills the worker.
            if len(body := msgspec.json.encode(reply)) <= self._max_bytes:
                return body
            reply = InvalidArgument(
                f"the answer takes {len(body)} bytes, over TorchServe's max_response_size of "
                f"{self._max_bytes}. Send fewer rows, or name fewer outputs"
            )
        code = 400 if isinstance(reply, InvalidArgument) else 503 if isinstance(reply, Unavailable) else 500
        context.set_response_status(code, idx=index)
        return json.dumps({"code": code, "type": type(reply).__name__, "message": str(reply)}).encode()

    def _describe(self) -> dict[str, Any]:
        """For the management API's `?customized=true`."""

        def tensors(config: Any, side: Any) -> dict[str, Any]:
            return {each.name: {"type": type_name(each), "shape": full_shape(config, each)} for each in side}

        return {
            config.name: {"inputs": tensors(config, config.input), "outputs": tensors(config, config.output)}
            | {name: json.loads(value.string_value) for name, value in config.parameters.items()}
            for config in self._repository.entries
        }


def _content_types(context: Any, index: int, request: dict[str, Any]) -> dict[str, str]:
    """TorchServe files each field's type among the headers, where a real header of that name replaces it."""
    found = {name: context.get_request_header(index, name) for name in request}
    return {name: each["content-type"] if isinstance(each, dict) else "" for name, each in found.items()}
