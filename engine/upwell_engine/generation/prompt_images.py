"""Where a prompt's images lie among its tokens."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from upwell_engine.chat.placeholders import ImageTexts
from upwell_engine.errors import InvalidArgument
from upwell_engine.images import Image
from upwell_engine.models.vision.rows import Encoded
from upwell_engine.scheduler.sequence import Span
from upwell_engine.text.tokenizer import Tokenizer


class PlacedImage(NamedTuple):
    digest: bytes
    runs: list[range]
    """The positions of its rows. A model that cuts an image into tiles puts text between them."""

    @property
    def rows(self) -> int:
        return sum(map(len, self.runs))


def written_out(
    prompt: str | list[int],
    images: Sequence[Image],
    texts: list[str],
    tokenizer: Tokenizer,
    reader: ImageTexts,
) -> str | list[int]:
    """With each image's `texts` in its placeholder's place. Token ids may come with that done."""
    token, spelling = reader.placeholder()
    if isinstance(prompt, str):
        return reader.written_out(
            prompt if token in prompt else spelling * len(images) + prompt, texts, "the prompt has"
        )
    if prompt.count(reader.token or 0) == sum(reader.layout(image).rows for image in images):
        return prompt
    own = tokenizer.encode(token, add_special_tokens=False)[-1]
    if (count := prompt.count(own)) != len(images):
        raise InvalidArgument(
            f"each image needs one {token}, but the prompt has {count} for {len(images)} images"
        )
    pieces = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    return [each for id in prompt for each in (next(pieces) if id == own else [id])]


def place(ids: list[int], images: Sequence[Image], reader: ImageTexts) -> tuple[PlacedImage, ...]:
    if not images:
        return ()
    positions, counts = np.flatnonzero(np.array(ids) == reader.token), [reader.layout(x).rows for x in images]
    if len(positions) != sum(counts):
        raise InvalidArgument(
            f"the prompt has {len(positions)} image tokens, but its images have {sum(counts)}; "
            "truncate_prompt_tokens cannot cut an image, and a prompt cannot add to one"
        )
    placed = []
    for image, own in zip(images, np.split(positions, np.cumsum(counts[:-1], dtype=int)), strict=True):
        runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
        placed.append(PlacedImage(image.digest, [range(run[0], run[-1] + 1) for run in runs if len(run)]))
    return tuple(placed)


def spans_of(
    images: Sequence[PlacedImage], encoded: Mapping[bytes, Encoded], two_way: bool
) -> tuple[Span, ...]:
    spans, shift = [], 0
    for digest, runs in images:
        (rows, grid), done = encoded[digest], 0
        for run in runs:
            own, positions = slice(done, done := done + len(run)), None
            if grid is not None:
                positions = grid[:, own] - grid[:, own].min() + run.start + shift
                shift = min(shift, int(positions.max()) + 1 - run.stop)
            spans.append(Span(run.start, run.stop, two_way, shift, rows[own], positions))
    return tuple(spans)
