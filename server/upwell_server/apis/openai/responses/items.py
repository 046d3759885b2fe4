"""Items of the Responses API, as chat messages."""

from collections.abc import Iterator
from typing import Any

from upwell_server.apis.common.fields import JsonObject
from upwell_server.apis.common.history import History, Picture, Piece, checked, unreadable

_ITEM_NEEDS = {
    "message": "a role, and text or parts in content",
    "reasoning": "lists in content and summary",
    "function_call": "strings in call_id, name and arguments",
    "function_call_output": "a call_id, and text or parts in output",
    "custom_tool_call": "strings in call_id, name and input",
    "custom_tool_call_output": "a call_id, and text or parts in output",
    "item_reference": "the id of an item of a stored response",
}
_PART_NEEDS = {
    "input_text": "a string in text",
    "output_text": "a string in text",
    "input_image": "a data: URL in image_url, and the role user",
}


def full_name(namespace: Any, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and isinstance(namespace, str) else name


def add_item(history: History, place: str, item: JsonObject) -> None:
    match item := item | {"type": item.get("type") or "message"}:
        case {"type": "message", "role": "user" | "assistant" as role, "content": str() | list() as content}:
            for piece in _content(f"{place}.content", content, takes_images=role == "user"):
                history.say(role, piece)
        case {"type": "message", "role": "system" | "developer", "content": str() | list() as content}:
            history.system(str(*_content(f"{place}.content", content, takes_images=False)))
        case {"type": "reasoning"} if isinstance(
            parts := item.get("content") or item.get("summary") or [], list
        ):
            if text := "\n\n".join(filter(None, map(_text, parts))):
                history.think(text)
        case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(arguments)}:
            history.call(id, full_name(item.get("namespace"), name), arguments)
        case {"type": "custom_tool_call", "call_id": str(id), "name": str(name), "input": str(text)}:
            history.call(id, full_name(item.get("namespace"), name), {"input": text})
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(id),
            "output": str() | list() as output,
        }:
            pieces = [output] if isinstance(output, str) else [_picture(x) or _text(x) for x in output]
            history.result(id, pieces)
        case {"type": str(kind)} if kind not in _ITEM_NEEDS and (
            kind.endswith(("_call", "_output")) or kind.startswith("mcp_")
        ):
            pass  # A hosted tool's, from a turn that OpenAI answered.
        case _:
            raise unreadable(place, item, _ITEM_NEEDS)


def _content(place: str, content: str | list[Any], takes_images: bool) -> Iterator[Piece]:
    """Its images, and the one text before, between and after them."""
    texts: list[str] = []
    for index, part in enumerate([{"text": content}] if isinstance(content, str) else content):
        if takes_images and (picture := _picture(part)):
            yield "\n".join(texts)
            yield checked(f"{place}[{index}].image_url", picture)
            texts = []
        elif (text := _text(part)) is None:
            raise unreadable(f"{place}[{index}]", part, _PART_NEEDS)
        elif text:
            texts.append(text)
    yield "\n".join(texts)


def _picture(part: Any) -> Picture | None:
    match part:
        case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
            return Picture(url)
    return None


def _text(part: Any) -> str | None:
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
    return None
