"""What a step's images add to its packet, and so to its batch."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upwell_engine.kernels.interface import Batch
from upwell_engine.models.vision.rows import ImageBatch
from upwell_engine.scheduler.step import Step

NO_IMAGES = [np.empty(0, np.int32)] * 4


def image_parts(
    step: Step, offsets: NDArray[Any], positions: NDArray[Any]
) -> tuple[NDArray[Any], list[NDArray[Any]]]:
    """The positions as the rope counts them, and the parts that `with_images` takes."""
    with_spans = [index for index, sequence in enumerate(step.sequences) if sequence.spans]
    if not with_spans:
        return positions, NO_IMAGES
    turned, inside = positions.copy(), []
    for index in with_spans:
        spans, start, end = step.sequences[index].spans, step.starts[index], step.ends[index]
        row, shift = offsets[index] - start, 0
        for span in spans[-1:] if start >= spans[-1].end else spans:
            if span.shift != shift and span.end < end:
                turned[row + max(start, span.end) : row + end] += span.shift - shift
            shift, first, last = span.shift, max(start, span.start), min(end, span.end)
            if first < last:
                inside.append(
                    (span, slice(row + first, row + last), slice(first - span.start, last - span.start))
                )
    if not inside:
        return turned, NO_IMAGES
    rows = np.concatenate([np.arange(taken.start, taken.stop) for _, taken, _ in inside])
    values = torch.cat([span.rows[own] for span, _, own in inside]).float().view(torch.int32).numpy()
    model = inside[0][0]
    axes = NO_IMAGES[0] if model.positions is None else np.tile(turned, (3, 1))
    horizons = positions + 1 if model.two_way else NO_IMAGES[0]
    for span, taken, own in inside:
        if span.positions is not None:
            axes[:, taken] = span.positions[:, own]
        if span.two_way:
            horizons[taken] = span.end
    return np.arange(len(turned)) if axes.size else turned, [rows, values.ravel(), axes.ravel(), horizons]


def with_images(batch: Batch, rows: Tensor, values: Tensor, axes: Tensor, horizons: Tensor) -> ImageBatch:
    return ImageBatch(
        **vars(batch),
        image_rows=rows.long(),
        image_values=values.view(torch.float32).view(len(rows), -1),
        axes=axes.view(3, -1) if axes.numel() else None,
        horizons=horizons if horizons.numel() else None,
    )
