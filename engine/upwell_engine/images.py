"""Images that come inside a request: their limits, and their pixels. It imports no torch.

No message here quotes an image, or a URL, which may hold a key.
"""

import base64
import binascii
import functools
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from upwell_engine.errors import InvalidArgument

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGE_BYTES = 20 * 2**20
"""Of the file, not of its base64."""
MAX_IMAGE_PIXELS = 8192 * 8192
MAX_ASPECT_RATIO = 200
"""Many models scale the shorter side up to a fixed size, which makes a thin strip huge."""
MAX_IMAGES = 100
MAX_TOTAL_BYTES = 32 * 2**20
"""Of all the images in one prompt. As base64, they fit in a body of 64 MiB."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow knows more, and runs other programs for some."""

_TEXT = re.compile(rb"[\t\n\r -~]*")
_DATA_URL = re.compile(rb"\s*data:([^,]{0,200}),", re.IGNORECASE)
_OTHER_URL = re.compile(rb"\s*[a-z][a-z0-9+.-]{0,20}:", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class Image:
    """A file whose header has passed the limits. Make one with `read_image`."""

    data: bytes = field(repr=False)
    media_type: str
    width: int
    height: int
    """As stored, before any EXIF orientation."""
    name: str = field(default="the image", compare=False)
    """Its place in the request, for errors."""
    is_file: bool = True
    """False for the bare pixels of Pillow's image, which the limits on files do not count."""

    @functools.cached_property
    def digest(self) -> bytes:
        """Of the whole file, so its size and orientation count as well as its pixels."""
        return hashlib.sha256(self.data).digest()

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def decode(self) -> "PIL.Image.Image":
        """Upright and in RGB, on white where it is transparent. Of an animation, the first frame."""
        import PIL.Image

        with _decoding(self.name):
            return _as_shown(PIL.Image.open(io.BytesIO(self.data), formats=FORMATS))


def read_image(name: str, given: Any) -> Image:
    """Checks an image without decoding its pixels. It is a file's bytes, base64, a data: URL or Pillow's."""
    import PIL.Image  # Late, since every Triton model imports this module.

    if isinstance(given, Image):
        return given
    if isinstance(given, PIL.Image.Image):
        _check_pixels(name, *given.size)
        with _decoding(name):
            picture = _as_shown(given.copy())
        picture.save(file := io.BytesIO(), "BMP")
        return Image(file.getvalue(), "image/bmp", *picture.size, name, is_file=False)
    data = _file(name, given)
    try:
        with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as opened:
            kind, size = opened.format, opened.size
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise InvalidArgument(f"{name} has more than the limit of {MAX_IMAGE_PIXELS} pixels", name) from None
    except Exception:  # As in `_decoding`.
        problem = f"is not an image in one of the formats {', '.join(FORMATS)}, or its header is damaged"
        raise InvalidArgument(f"{name} {problem}", name) from None
    _check_pixels(name, *size)
    # A camera's JPEG with a second picture in it is an MPO.
    return Image(data, f"image/{'jpeg' if kind == 'MPO' else str(kind).lower()}", *size, name)


def read_images(name: str, given: Sequence[Any]) -> list[Image]:
    """The images of one prompt."""
    check_count(name, len(given))
    return checked_together(name, (read_image(f"{name}[{at}]", each) for at, each in enumerate(given)))


def checked_together(name: str, images: Iterable[Image]) -> list[Image]:
    """Stops at the first image that is one too many."""
    taken, size = list[Image](), 0
    for image in images:
        taken.append(image)
        check_count(name, len(taken))
        if (size := size + len(image.data) * image.is_file) > MAX_TOTAL_BYTES:
            raise InvalidArgument(f"the images in {name} may take {MAX_TOTAL_BYTES} bytes in all", name)
    return taken


def check_count(name: str, count: int) -> None:
    if count > MAX_IMAGES:
        raise InvalidArgument(f"{name} may hold at most {MAX_IMAGES} images", name)


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except Exception:  # Pillow's decoders raise many kinds, and some quote the file.
        raise InvalidArgument(f"{name} is damaged or cut short", name) from None


def _as_shown(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """It may change `picture`."""
    import PIL.Image
    import PIL.ImageOps

    picture.load()
    # Editors leave damaged tags behind, which must not cost the pixels.
    with suppress(Exception):
        PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16"):  # Converting would clip it to white.
        picture = picture.convert("I").point(lambda value: value / 257 + 0.5)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    picture, white = picture.convert("RGBA"), PIL.Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white


def _check_pixels(name: str, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        limit = f"an image has 1 to {MAX_IMAGE_PIXELS} pixels"
        raise InvalidArgument(f"{name} is {width} by {height} pixels, but {limit}", name)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        limit = f"one side may be at most {MAX_ASPECT_RATIO} times the other"
        raise InvalidArgument(f"{name} is {width} by {height} pixels, but {limit}", name)


def _file(name: str, given: Any) -> bytes:
    if not isinstance(given, str | bytes | bytearray | memoryview):
        raise InvalidArgument(f"{name} must be base64 or a data: URL, not {type(given).__name__}", name)
    data = given.encode(errors="replace") if isinstance(given, str) else bytes(given)
    # Every format has bytes in its header that text has not.
    if isinstance(given, str) or _TEXT.fullmatch(data[:256]):
        data = _from_text(name, data)
    else:
        _check_bytes(name, len(data))
    if not data:
        raise InvalidArgument(f"{name} is empty", name)
    return data


def check_inline(name: str, given: str) -> None:
    """Refuses a URL or a path. It reads only the start, so it holds up no event loop."""
    if (start := given[:1024]) == given:
        read_image(name, given)
    else:
        _base64_in(name, start.encode(errors="replace"))


def _base64_in(name: str, text: bytes) -> bytes:
    if start := _DATA_URL.match(text):
        text = text[start.end() :]
        if text and not start[1].lower().endswith(b";base64"):
            raise InvalidArgument(f"{name} must be in base64, as in data:image/png;base64,...", name)
    elif _OTHER_URL.match(text):
        problem = "is a URL, but the server fetches none; send the image itself, in base64 or as a data: URL"
        raise InvalidArgument(f"{name} {problem}", name)
    return text


def _from_text(name: str, text: bytes) -> bytes:
    # The base64 command wraps its lines, and some libraries leave out the padding.
    text = _base64_in(name, text).translate(_FROM_URL_SAFE, b" \t\n\r").rstrip(b"=")
    _check_bytes(name, len(text) * 3 // 4)
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        problem = "is not valid base64; the server reads no path and fetches no URL, so send the image itself"
        raise InvalidArgument(f"{name} {problem}", name) from None


def _check_bytes(name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InvalidArgument(f"{name} has {size} bytes, over the limit of {MAX_IMAGE_BYTES}", name)
