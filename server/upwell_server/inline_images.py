"""Images in JSON: the room that they take, which the limits on text do not count, and the time."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from upwell_engine.images import MAX_TOTAL_BYTES

MAX_SPELLED_BYTES = MAX_TOTAL_BYTES * 7 // 5
"""Base64 takes four thirds. Line breaks and escaped slashes take the rest."""
# A long string that starts as a data: URL does, or as the base64 of a file in one of the formats.
_IMAGE = re.compile(rb""""(?:data:|iVBOR|\\?[/_]9j|UklGR|R0lGOD|Qk|SUk[qr]|TU0A|AAAA.GZ0eX)[^"]{256,}""")
# Not the loop's own pool, where Redis would wait. And more threads would only take the GIL from the loop.
_THREAD = ThreadPoolExecutor(1, thread_name_prefix="images")

Result = TypeVar("Result")


async def aside(has_images: object, work: Callable[..., Result], *arguments: Any) -> Result:
    """Work on images leaves the event loop to others' streams. Work on text waits for no image."""
    if not has_images:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work, *arguments)


def size_without_images(json: bytes | bytearray) -> int:
    """Found without parsing, whose cost is in the number of values and is what a limit on text bounds."""
    return len(json) - sum(found.end() - found.start() for found in _IMAGE.finditer(json))
