"""Rows of OpenAI's batch format. The gateway's own routes read their bodies and word their responses."""

import inspect
import secrets
from typing import Any

import msgspec

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import refusal
from upwell_server.apis.common.dialect import encode
from upwell_server.apis.common.fields import validated
from upwell_server.apis.common.request import CONTEXT, SCHEDULING, RequestContext
from upwell_server.apis.common.service import Service
from upwell_server.apis.openai import DIALECT
from upwell_server.batch.errors import Outcome
from upwell_server.batch.recipe import Recipe, StoredRequest

EMBEDDINGS = "/v1/embeddings"
_URLS = ("/v1/chat/completions", "/v1/completions", EMBEDDINGS)
_HANDLERS = {route.path: route.handler for route in DIALECT.routes if route.path in _URLS}


def is_openai(fields: dict[str, Any]) -> bool:
    has_body, has_route = isinstance(fields.get("body"), dict), str(fields.get("url")).startswith("/v1/")
    return has_body + has_route + ("custom_id" in fields) > 1


def read_request(fields: dict[str, Any], recipe: Recipe) -> StoredRequest:
    url, body = fields.get("url"), fields.get("body")
    if str(url) not in _HANDLERS:
        raise refusal("url", f"one of {', '.join(_HANDLERS)}", url)
    if fields.get("method", "POST") != "POST":
        raise refusal("method", "POST", fields["method"])
    if not isinstance(body, dict):
        raise refusal("body", "a JSON object", body)
    if body.get("stream"):
        raise InvalidArgument("stream is not supported in a batch")
    # A row is its operator's own, and may set what a gateway's caller may not.
    body = {name: value for name, value in body.items() if value is not None}
    own = (*SCHEDULING, "use_beam_search", "best_of")
    sampling = recipe.sampling | {name: body.pop(name) for name in own if name in body}
    return {"url": url, "body": body, "sampling": sampling, "system": recipe.system, "chat": recipe.chat}


def llm_of(request: StoredRequest) -> str | None:
    """The `model` of a row that generates."""
    match request:
        case {"url": url, "body": {"model": str(model)}} if url != EMBEDDINGS:
            return model
    return None


async def respond(service: Service, request: StoredRequest) -> dict[str, Any]:
    """The body of the response."""
    if not (handler := _HANDLERS.get(request["url"])):
        raise InvalidArgument(f"this worker does not know {request['url']}; upgrade it")
    body = validated(inspect.signature(handler).parameters["body"].annotation, request["body"])
    CONTEXT.set(RequestContext(request["sampling"]))
    return msgspec.json.decode(encode(await handler(service, body)))


def write_outcome(outcome: Outcome) -> dict[str, Any]:
    """All of an output row but its `custom_id`."""
    key, response = secrets.token_hex(12), None
    if result := outcome.get("result"):
        response = {"status_code": 200, "request_id": f"req_{key}", "body": result["response"]}
    return {"id": f"batch_req_{key}", "response": response, "error": outcome.get("error")}


def as_cells(response: dict[str, Any]) -> dict[str, Any]:
    """For a table, whose `choices` column takes all that the others have no room for."""
    if "data" in response:
        return {"choices": response["data"]}
    choices = [{"text": each.get("message", {}).get("content")} | each for each in response["choices"]]
    first, *others = choices
    has_more = others or first["logprobs"] or {"tool_calls", "reasoning"} & {*first.get("message", ())}
    return first | {"model": response["model"], "choices": choices if has_more else None}
