"""Builds chat messages from an API whose history is a flat run of items or blocks."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from upwell_engine.chat.messages import Message, image_part
from upwell_engine.errors import InvalidArgument
from upwell_engine.images import read_image
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.service import Info

UNREADABLE = "[This part of the result is not text, and cannot be shown.]"
"""A refusal would end the agent's session, because the result stays in its history."""


class Picture(NamedTuple):
    url: str
    """Or bare base64."""


Piece = str | Picture


class History:
    """Neighbours of one role become one message, as many templates demand."""

    def __init__(self, model: Info, earlier: Sequence[Message] = ()) -> None:
        self._has_vision = "vision" in model.get("capabilities", ())
        self._messages = list(earlier)
        self._unjoined: dict[str, list[Piece]] = {}
        """The last message's pieces, by key."""

    @property
    def messages(self) -> list[Message]:
        while self._unjoined:
            key, pieces = self._unjoined.popitem()
            self._messages[-1][key] = _content(filter(None, pieces), "\n\n")
        return self._messages

    def system(self, text: str) -> None:
        """Later ones join the turn where they stand: moved to the top, they would spoil the prefix cache."""
        role = self._messages[-1]["role"] if self._messages else "system"
        if text:
            self.say("user" if role == "assistant" else role, text)

    def say(self, role: str, piece: Piece, key: str = "content") -> None:
        message = self._message(role)
        if key not in self._unjoined:
            self._unjoined[key] = _pieces(message.get(key, ""))
        self._unjoined[key].append(piece)

    def think(self, text: str) -> None:
        self.say("assistant", text, "reasoning")

    def call(self, id: str, name: str, arguments: Any) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def result(self, id: str, pieces: Iterable[Piece | None], opening: str = "") -> None:
        """None is a part that this server cannot read."""
        first, *rest = [*map(self._readable, pieces)] or [""]
        shown: list[Piece] = [opening + first] if isinstance(first, str) else [opening, first]
        self.messages.append({"role": "tool", "tool_call_id": id, "content": _content(shown + rest, "\n")})

    def _readable(self, piece: Piece | None) -> Piece:
        if isinstance(piece, Picture) and self._has_vision:
            with suppress(InvalidArgument):
                read_image("image", piece.url)
                return piece
        return piece if isinstance(piece, str) else UNREADABLE

    def _message(self, role: str) -> Message:
        if not self._messages or self._messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": ""})
        return self._messages[-1]


def _content(pieces: Iterable[Piece], gap: str) -> str | list[dict[str, Any]]:
    """In the form that a `Chat` gives it: text, unless it has images."""
    parts: list[dict[str, Any]] = []
    run: Any
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if not is_text:
            parts += (image_part(picture.url) for picture in run)
        elif text := gap.join(run):
            parts.append({"type": "text", "text": text})
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _pieces(content: str | list[dict[str, Any]]) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return [part["text"] if "text" in part else Picture(part["image_url"]["url"]) for part in content]


def has_pictures(given: Any) -> bool:
    """Of the items or blocks in a body."""
    match given:
        case list():
            return any(map(has_pictures, given))
        case {"type": "image" | "input_image"}:
            return True
        case dict():
            return has_pictures([given[key] for key in ("content", "output") if key in given])
    return False


def checked(place: str, picture: Picture) -> Picture:
    """The engine checks it too, but cannot name its place in the dialect's own body."""
    read_image(place, picture.url)
    return picture


def unreadable(place: str, part: Any, needs: dict[str, str]) -> HttpError:
    """`needs` has what each known type of part must hold."""
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        return invalid(place, "must be an object with a type")
    if kind in needs:
        return invalid(place, f"has the type {kind}, and so needs {needs[kind]}")
    return invalid(place, f"has the type {kind[:40]!r}, but this server reads only {', '.join(needs)}")
