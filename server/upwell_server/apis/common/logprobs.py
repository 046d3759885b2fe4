"""Log-probabilities, in the shape that OpenAI's chat and Ollama share."""

from typing import Any

import msgspec

from upwell_client import Logprob
from upwell_client.results import Position
from upwell_server.apis.common.dialect import encode, encode_each
from upwell_server.apis.common.errors import invalid


def requested(logprobs: bool | None, top: int | None) -> dict[str, int]:
    """The sampling parameter that a body's `logprobs` and `top_logprobs` stand for."""
    if top and not logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return {"logprobs": top or 0} if logprobs else {}


def likeliest(position: Position, count: int) -> list[Logprob]:
    return sorted(position, key=lambda each: each.rank)[:count]


async def token_entries(positions: list[Position], top: int) -> msgspec.Raw:
    entries = await encode_each(
        _entry(position[0]) | {"top_logprobs": [_entry(each) for each in likeliest(position, top)]}
        for position in positions
    )
    return msgspec.Raw(encode(entries))


def _entry(token: Logprob) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.token_bytes)}
