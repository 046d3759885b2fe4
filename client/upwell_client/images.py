"""Images as a caller gives them, and as they travel. The server checks what they hold."""

import base64
import binascii
import os
import re
from collections.abc import Sequence
from pathlib import Path

from upwell_client.errors import InvalidArgument

Image = str | bytes | os.PathLike[str]
"""A path, a file's bytes, or a data: URL."""
Images = Image | Sequence[Image]

MAX_SHOWN_PATH = 200
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def listed(images: Images | None) -> list[Image]:
    return list(images) if isinstance(images, list | tuple) else [] if images is None else [images]  # type: ignore[list-item]


def in_base64(name: str, images: Images | None) -> list[str]:
    return [
        each if is_data_url(each) else base64.b64encode(file_bytes(f"{name}[{index}]", each)).decode()  # type: ignore[misc]
        for index, each in enumerate(listed(images))
    ]


def is_data_url(image: object) -> bool:
    return isinstance(image, str) and image.startswith("data:")


def file_bytes(name: str, image: Image) -> bytes:
    """No error quotes a URL, which may hold a key, or what may be an image in base64."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str | os.PathLike):
        raise InvalidArgument(f"{name} must be a path, bytes or a data: URL, not {type(image).__name__}")
    if is_data_url(image):
        try:
            return base64.b64decode(str(image).partition(",")[2])
        except (binascii.Error, ValueError):
            raise InvalidArgument(f"{name} is a data: URL without valid base64") from None
    if isinstance(image, str) and _URL.match(image):
        raise InvalidArgument(f"{name} is a URL, but the server fetches none; download the image first")
    try:
        return Path(os.path.expanduser(image)).read_bytes()
    except (OSError, ValueError) as error:
        shown = f", {os.fspath(image)}," if len(os.fspath(image)) <= MAX_SHOWN_PATH else ""
        raise InvalidArgument(f"{name}{shown} cannot be read: {getattr(error, 'strerror', error)}") from None
