"""Rows of OpenAI's batch format, and their results."""

import secrets
import time
from typing import Any

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import refusal
from upwell_server.batch.errors import Outcome
from upwell_server.batch.recipe import Recipe, Request, checked_messages, engine_names

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_LABELS = {"model", "user", "metadata", "safety_identifier", "prompt_cache_key"}
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "stream": [False],
    "store": [False],
    "echo": [False],
    "logprobs": [False],
    "top_logprobs": [0],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
}


def is_openai(fields: dict[str, Any]) -> bool:
    has_body, has_route = isinstance(fields.get("body"), dict), str(fields.get("url")).startswith("/v1/")
    return has_body + has_route + ("custom_id" in fields) > 1


def read_request(fields: dict[str, Any], recipe: Recipe) -> Request:
    url, body = fields.get("url"), fields.get("body")
    if url not in (CHAT, COMPLETIONS):
        raise refusal("url", f"{CHAT} or {COMPLETIONS}", url)
    if fields.get("method", "POST") != "POST":
        raise refusal("method", "POST", fields["method"])
    if not isinstance(body, dict):
        raise refusal("body", "a JSON object", body)
    given = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    for name, neutral in _NEUTRAL_VALUES.items():
        value = given.pop(name, neutral[0])
        if not any(value == each and type(value) is type(each) for each in neutral):
            raise InvalidArgument(f"{name} is not supported in a batch")
    if url == CHAT:
        content = checked_messages(given.pop("messages", None))
    else:
        content = given.pop("prompt", None)
        if isinstance(content, list) and not all(isinstance(token, int) for token in content):
            raise refusal("prompt", "one text or one list of token ids", content)
    defaults = {"max_tokens": None if url == CHAT else 16}
    return recipe.ask(content, defaults | recipe.sampling | engine_names(given))


def write_outcome(url: str, outcome: Outcome) -> dict[str, Any]:
    """All of an output row but its `custom_id`."""
    key, response = secrets.token_hex(12), None
    if result := outcome.get("result"):
        response = {"status_code": 200, "request_id": f"req_{key}", "body": _body(url == CHAT, key, result)}
    return {"id": f"batch_req_{key}", "response": response, "error": outcome.get("error")}


def _body(is_chat: bool, key: str, result: dict[str, Any]) -> dict[str, Any]:
    def said(text: str) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        return {"message": message} if is_chat else {"text": text}

    usage = {name: result[name] for name in ("prompt_tokens", "completion_tokens")}
    return {
        "id": f"chatcmpl-{key}" if is_chat else f"cmpl-{key}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": result["model"],
        "choices": [
            {"index": index, **said(each["text"]), "logprobs": None, "finish_reason": each["finish_reason"]}
            for index, each in enumerate(result.get("choices", [result]))
        ],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }
