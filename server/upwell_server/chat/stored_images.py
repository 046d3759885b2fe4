"""A conversation's record names each image by its digest. The images are stored apart, and may be lost."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from upwell_engine.chat.messages import Message, image_part, image_urls, text_of
from upwell_engine.errors import EngineError, Unavailable
from upwell_server.chat.store import RESPONSE_PREFIX, Store, from_record, image_id, to_record

LOST = "[An image was here, and is no longer stored.]"


def read_conversation(store: Store, id: str) -> list[Message]:
    def fetched(digest: str) -> dict[str, Any]:
        url = store.read(image_id(id, digest))
        return image_part(url.decode()) if url else {"type": "text", "text": LOST}

    messages = from_record(store.read(id))
    return messages if id.startswith(RESPONSE_PREFIX) else [_replaced(each, fetched) for each in messages]


def write_conversation(store: Store, id: str, owner: str, messages: list[Message]) -> None:
    """No messages is no conversation. A response keeps its images, since it gives way as a whole."""
    if id.startswith(RESPONSE_PREFIX):
        return store.write(id, owner, to_record(messages))
    earlier, urls = _digests(store.read(id)), dict[str, bytes]()

    def named(url: str) -> dict[str, Any]:
        digest = hashlib.sha256(spelled := url.encode()).hexdigest()
        urls[digest] = spelled
        return image_part(digest)

    record = to_record([_replaced(each, named) for each in messages])
    for digest, url in urls.items():
        try:
            # An earlier one too, so that it lasts as long as the record.
            store.write(image_id(id, digest), owner, url)
        except Unavailable:
            if digest not in earlier:
                raise
    store.write(id, owner, record)
    with suppress(Unavailable):  # They expire.
        for digest in earlier - urls.keys():
            store.write(image_id(id, digest), owner, None)


def _digests(record: bytes | None) -> set[str]:
    """Empty for a record that cannot be read, which must still be possible to delete."""
    with suppress(EngineError):
        return {digest for _, digest in image_urls(from_record(record))}
    return set()


def _replaced(message: Message, replace: Callable[[str], dict[str, Any]]) -> Message:
    if isinstance(content := message["content"], str):
        return message
    parts = [part if part["type"] == "text" else replace(part["image_url"]["url"]) for part in content]
    message = message | {"content": parts}
    return message if any(image_urls([message])) else message | {"content": text_of(message)}
