"""The step of a `NAME_image` ensemble that comes before the network."""

import numpy as np

from upwell_engine.errors import InvalidArgument
from upwell_engine.images import checked_together, read_image
from upwell_server.artifacts.batching import Answer
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.manifest import Preprocess


class PreprocessStep:
    def __init__(self, manifest: Preprocess) -> None:
        self._plan = manifest.plan

    def answer(self, requests: list[Arrays], wanted: set[str]) -> list[Answer]:
        return [self._preprocess(request) for request in requests]

    def _preprocess(self, request: Arrays) -> Answer:
        files = enumerate(request["image"].ravel())
        try:
            # Every header is checked before any pixel is decoded.
            images = checked_together(
                "one request", (read_image(f"image {row}", file) for row, file in files)
            )
            pixels = [self._plan.apply(image.decode()) for image in images]
        except InvalidArgument as error:
            return error
        return {"pixel_values": np.stack(pixels)} if pixels else InvalidArgument("image is empty")
