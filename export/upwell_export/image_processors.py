"""Finds the `Preprocessing` that gives the pixels of a checkpoint's image processor."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image

from upwell_engine.pixels import Preprocessing
from upwell_export.errors import ExportError

# Widths and heights whose margins, once resized, are odd and even.
TRIAL_SIZES = ((333, 250), (97, 141), (301, 307), (411, 198), (150, 233), (640, 480), (259, 391), (500, 333))


def read_preprocessing(model: str, processor: Any) -> Preprocessing:
    """Processors share few settings, but many do the same. So each likely reading is tried against it."""

    def process(picture: PIL.Image.Image) -> np.ndarray:
        return processor(images=picture, return_tensors="pt")["pixel_values"][0].numpy()

    colours = ("black", "red", "lime", "blue")
    plain = [process(PIL.Image.new("RGB", (64, 64), colour)) for colour in colours]
    _, height, width = plain[0].shape
    black, *primaries = (each[:, height // 2, width // 2].astype(np.float64) for each in plain)
    weights = ((np.stack(primaries, axis=1) - black[:, None]) / 255).tolist()
    random = np.random.default_rng(0)
    noise = [
        PIL.Image.fromarray(random.integers(256, size=(h, w, 3), dtype=np.uint8)) for w, h in TRIAL_SIZES
    ]
    trials = [(picture, process(picture)) for picture in noise]
    tolerance = np.abs(weights).max() / 100  # Of one level of colour.
    readings = itertools.product(_sizes(processor, height, width), PIL.Image.Resampling, (False, True))
    for resize, resample, to_even in readings:
        plan = Preprocessing(resize, int(resample), (height, width), to_even, weights, black.tolist())
        if all(
            want.shape == plain[0].shape and np.abs(plan.apply(picture) - want).max() <= tolerance
            for picture, want in trials
        ):
            return plan
    raise ExportError(
        f"The image processor of {model}, a {type(processor).__name__}, does more than resize, "
        "crop the centre to a fixed size and normalise, so it cannot be exported."
    )


def _sizes(processor: Any, height: int, width: int) -> Iterator[tuple[int, int] | int]:
    settings = getattr(processor, "data_config", None) or processor.to_dict()  # The first is timm's.
    size = dict(settings.get("size") or {})
    edge = size.get("shortest_edge")
    sides = size.get("height") or edge or height, size.get("width") or edge or width
    for share in (1, settings.get("crop_pct") or 224 / 256):
        tall, wide = (int(side / share) for side in sides)
        if tall >= height and wide >= width:
            yield from (tall, (tall, wide)) if tall == wide else [(tall, wide)]


def sample_picture(seed: int) -> PIL.Image.Image:
    """Clouds, with detail at every scale as in a photograph. Noise is out of a model's usual range."""
    random = np.random.default_rng(seed)
    layers = [
        PIL.Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).resize((256, 256))
        for side in (2, 4, 8, 16, 64)
    ]
    mean = np.mean([np.asarray(layer) for layer in layers], axis=0)
    return PIL.Image.fromarray((2.5 * (mean - 128) + 128).clip(0, 255).astype(np.uint8))
