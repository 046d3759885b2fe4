"""How a prompt's text holds images: a placeholder for each, which is written out as the image's tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from upwell_engine.errors import InvalidArgument
from upwell_engine.images import Image


class Placeholder(NamedTuple):
    token: str
    spelling: str
    """With the tokens that a template puts around it."""


class Layout(NamedTuple):
    text: str
    """Takes the placeholder's place."""
    rows: int
    """How often the text has the image token."""


class ImageTexts:
    """That of a model that reads only text. One that reads images has a subclass."""

    token: int | None = None
    """Stands for one row of an image."""
    two_way = False
    """Each run of that token must be computed in one step."""

    def __init__(self, why_not: str = "") -> None:
        self._why_not = why_not

    def placeholder(self) -> Placeholder:
        raise self.refusal()

    def layout(self, image: Image) -> Layout:
        raise self.refusal()

    def texts(self, images: Sequence[Image], most_rows: int) -> list[str] | None:
        """None as soon as they are known to take more than `most_rows` tokens."""
        texts = []
        for text, rows in map(self.layout, images):
            texts.append(text)
            if (most_rows := most_rows - rows) < 0:
                return None
        return texts

    def written_out(self, prompt: str, texts: Sequence[str], source: str) -> str:
        """Done before tokenising, as transformers does, since an image's text may join that around it."""
        first, *rest = prompt.split(token := self.placeholder().token)
        if len(rest) != len(texts):
            raise InvalidArgument(
                f"each image needs one {token}, but {source} {len(rest)} for {len(texts)} images"
            )
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def refusal(self) -> InvalidArgument:
        because = self._why_not and f": {self._why_not}"
        return InvalidArgument(f"the request has images, but this model reads only text{because}")
