"""The images of a row: files beside the input, or inline."""

import json
import re
from pathlib import Path
from typing import Any
from unicodedata import normalize

from upwell_engine.errors import InvalidArgument
from upwell_engine.images import MAX_IMAGE_BYTES, Image, check_count, checked_together, read_image

LONGEST_PATH = 1024
_INLINE = re.compile(r"data:|[a-z][a-z0-9+.-]+://|[A-Za-z0-9+/]{64,}={0,2}\Z", re.IGNORECASE)
_JSON_LIST = re.compile(r"""\s*\[\s*["'\]]""")


def read_cell(cell: Any, name: str, folder: Path) -> list[str]:
    """Gives data: URLs. The cell holds one image or a list, which a table spells as JSON."""
    if isinstance(cell, str) and _JSON_LIST.match(cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise InvalidArgument(f"{name} must be one image, or a list of them in valid JSON") from None
    given = cell if isinstance(cell, list) else [] if cell is None else [cell]
    if not all(isinstance(each, str) for each in given):
        raise InvalidArgument(f"{name} must hold paths, base64 or data: URLs")
    check_count(name, len(given))
    images = (_read(name, text, folder) for each in given if (text := each.strip()))
    return [image.url for image in checked_together(name, images)]


def _read(name: str, text: str, folder: Path) -> Image:
    if len(text) > LONGEST_PATH or _INLINE.match(text):
        return read_image(name, text)
    # Windows writes backslashes, and quotes a copied path. macOS keeps an accent apart from its letter.
    plain = text.strip('"').replace("\\", "/").replace("\xa0", " ")
    spellings = [text, normalize("NFC", plain), normalize("NFD", plain)]
    try:
        path = next((folder / each for each in spellings if (folder / each).is_file()), None)
        if path is None:
            raise InvalidArgument(
                f"{name} names {text!r:.200}, but there is no such file in {folder.resolve()}"
            )
        if (size := path.stat().st_size) > MAX_IMAGE_BYTES:
            raise InvalidArgument(f"{path} has {size} bytes, over the limit of {MAX_IMAGE_BYTES}")
        return read_image(str(path), path.read_bytes())
    except OSError as error:
        raise InvalidArgument(f"{name} names {text!r:.200}, which cannot be read: {error.strerror}") from None
