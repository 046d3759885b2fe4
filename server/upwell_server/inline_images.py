"""The room that images take in JSON, where the limits on text do not count them."""

import re

from upwell_engine.images import MAX_TOTAL_BYTES

MAX_SPELLED_BYTES = MAX_TOTAL_BYTES * 7 // 5
"""Base64 takes four thirds. Line breaks and escaped slashes take the rest."""
# A long string that starts as a data: URL does, or as the base64 of a file in one of the formats.
_IMAGE = re.compile(rb""""(?:data:|iVBOR|\\?[/_]9j|UklGR|R0lGOD|Qk|SUk[qr]|TU0A|AAAA.GZ0eX)[^"]{256,}""")


def size_without_images(json: bytes | bytearray) -> int:
    """Found without parsing, whose cost is in the number of values and is what a limit on text bounds."""
    return len(json) - sum(found.end() - found.start() for found in _IMAGE.finditer(json))
