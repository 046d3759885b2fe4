"""An image classifier's preprocessing, as data: resize, crop the centre, and normalise. No torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import PIL.Image

MAX_RESIZED_PIXELS = 2**22


@dataclass(frozen=True)
class Preprocessing:
    """Stored in an export's `upwell.json`, field for field. Sizes are a height and a width."""

    resize: tuple[int, int] | int  # One number is for the shorter side, and keeps the aspect ratio.
    resample: int  # One of Pillow's filters.
    crop: tuple[int, int]
    crop_to_even: (
        bool  # Where the margin is odd, torchvision rounds half of it to even, and transformers down.
    )
    weights: list[list[float]]  # Of red, green and blue, for each of the model's channels.
    offsets: list[float]

    def apply(self, picture: "PIL.Image.Image") -> np.ndarray:
        """An RGB picture as float32 [channels, height, width]."""
        if isinstance(self.resize, int):
            width, height = (int(self.resize * side / min(picture.size)) for side in picture.size)
        else:
            height, width = self.resize
        rounded = round if self.crop_to_even else int
        top, left = rounded((height - self.crop[0]) / 2), rounded((width - self.crop[1]) / 2)
        box = left, top, left + self.crop[1], top + self.crop[0]
        if width * height <= MAX_RESIZED_PIXELS:
            picture = picture.resize((width, height), self.resample).crop(box)
        else:
            # A thin strip would grow to gigabytes. Resizing only what is kept rounds a little differently.
            x, y = picture.width / width, picture.height / height
            kept = box[0] * x, box[1] * y, min(box[2] * x, picture.width), min(box[3] * y, picture.height)
            picture = picture.resize(self.crop[::-1], self.resample, kept)
        colours = np.asarray(picture).transpose(2, 0, 1).astype(np.float32)
        mixed = np.einsum("oc,chw->ohw", np.array(self.weights, np.float32), colours)
        return mixed + np.array(self.offsets, np.float32)[:, None, None]
