"""Chooses a route, and shares its users out. It keeps no state, so every gateway chooses alike."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

from upwell_engine.chat.messages import Chat, text_of
from upwell_engine.request import Prompt
from upwell_server.apis.common.request import ApiRequest
from upwell_server.apis.common.service import CHARACTERS_PER_TOKEN
from upwell_server.gateway.config import Route


def route_for(routes: Sequence[Route], request: ApiRequest) -> Route:
    """`routes` are one model's. A conversation's length is known only to its server, so it takes the last."""
    if len(routes) == 1 or request.session_id is not None:
        return routes[-1]
    length = prompt_characters(request)
    return next(route for route in routes if length <= (route.max_prompt_characters or math.inf))


def prompt_characters(request: ApiRequest) -> int:
    if not isinstance(prompt := request.prompt, Chat):
        return len(prompt) * (1 if isinstance(prompt, str) else CHARACTERS_PER_TOKEN)
    messages = [[text_of(each, image=""), each.get("tool_calls")] for each in prompt.messages]
    return _characters([messages, prompt.tools])


def without_images(prompt: Prompt) -> Any:
    """As JSON data, with a word in the place of each image."""
    if not isinstance(prompt, Chat):
        return prompt
    return [each | {"content": text_of(each, "[image]")} for each in prompt.messages]


def ranked(route: Route, user: str) -> list[str]:
    """The split's names, the user's own first.

    This is weighted rendezvous hashing: raising one weight moves users to that name, and moves no others.
    """
    weights = {name: weight for name, weight in route.split.items() if weight}
    return sorted(weights, key=lambda name: -math.log(draw(route.model, name, user)) / weights[name])


def draw(*words: str) -> float:
    """Uniform in (0, 1), and the same for the same words."""
    digest = hashlib.blake2b("\0".join(words).encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 0.5) / 2**48


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
