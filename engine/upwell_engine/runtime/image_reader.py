"""A checkpoint's processor and vision tower, each loaded when it is first needed."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import PIL.Image
import torch

from upwell_engine.chat.placeholders import ImageTexts, Layout, Placeholder
from upwell_engine.errors import EngineError, InvalidArgument, LoadError
from upwell_engine.images import Image, read_image
from upwell_engine.models.vision.config import Vision
from upwell_engine.models.vision.rows import Encoded

if TYPE_CHECKING:
    from upwell_engine.models.vision.processor import Processor
    from upwell_engine.models.vision.tower import Tower

MOST_LAYOUTS = 1024
MOST_PIXEL_BYTES = 128 * 2**20
MOST_PROCESSED = 16
TRIAL_SIZE = 4032, 3024
"""A phone's photo."""

Part = TypeVar("Part")

logger = logging.getLogger(__name__)


class Lazy(Generic[Part]):
    """Tried once, on whichever thread comes first."""

    # transformers imports its modules late, in a way that two threads can break.
    _loading = threading.Lock()

    def __init__(self, name: str, load: Callable[[], Part]) -> None:
        self._name, self._load, self.failure = name, load, ""
        self._part: Part | None = None

    def __call__(self) -> Part:
        if self._part is None and not self.failure:
            with self._loading:
                try:
                    if self._part is None and not self.failure:
                        self._part = self._load()
                except Exception as error:  # transformers raises many kinds.
                    self.failure = f"its {self._name} cannot be loaded: {' '.join(str(error).split())}"
                    logger.warning("Images will be refused, since %s", self.failure)
        if self._part is None:
            raise ImageTexts(self.failure).refusal()
        return self._part


class ImageReader(ImageTexts):
    """`encode` is for one thread, and the rest for any. A model that only gets text pays for none of it."""

    def __init__(
        self,
        folder: Path,
        vision: Vision,
        options: Mapping[str, Any],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        def load_processor() -> "Processor":
            from upwell_engine.models.vision.processor import Processor

            return Processor(folder, vision, options)

        def load_tower() -> "Tower":
            from upwell_engine.models.vision.tower import Tower

            return Tower(folder, vision, device, dtype)

        super().__init__()
        self.token, self.two_way = vision.token, bool(vision.two_way)
        self.row_bytes = vision.row_size * dtype.itemsize
        self._processor, self._tower = Lazy("processor", load_processor), Lazy("vision tower", load_tower)
        # On a stream of its own, the tower runs between the kernels of others' steps.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._threads = torch.get_num_threads()
        self._layouts: dict[bytes, Layout] = {}
        self._processed: dict[bytes, dict[str, Any]] = {}
        """The latest images' pixels, which the tower is likely to want next."""
        self._lock = threading.Lock()
        if options:
            try:
                self.layout(_trial((64, 64)))
            except InvalidArgument as error:
                raise LoadError(
                    f"cannot use mm_processor_kwargs: {self._processor.failure or error}"
                ) from None

    def warm_up(self) -> str:
        """Encodes a large image, so that a GPU's pool leaves room for that. Returns any failure."""
        try:
            self.encode(_trial(TRIAL_SIZE))
        except Exception as error:  # transformers raises many kinds.
            return self._processor.failure or self._tower.failure or str(error)
        return ""

    def placeholder(self) -> Placeholder:
        return self._processor().placeholder

    def layout(self, image: Image) -> Layout:
        with self._lock:
            if layout := self._layouts.pop(image.digest, None):
                self._layouts[image.digest] = layout
                return layout
        layout, inputs = self._processor()(image)
        with self._lock:
            self._layouts[image.digest], self._processed[image.digest] = layout, inputs
            if len(self._layouts) > MOST_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            sizes = {key: each["pixel_values"].nbytes for key, each in self._processed.items()}
            while len(sizes) > MOST_PROCESSED or sum(sizes.values()) > MOST_PIXEL_BYTES:
                del self._processed[oldest := next(iter(sizes))], sizes[oldest]
        return layout

    def encode(self, image: Image) -> Encoded:
        # The tower's bits may depend on this, and the stepping thread's count moves with other engines' load.
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        rows, tower = self.layout(image).rows, self._tower()
        with self._lock:
            inputs = self._processed.pop(image.digest, None)
        try:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                encoded = tower(inputs or self._processor()(image)[1])
        except torch.OutOfMemoryError:
            problem = "is too large for the GPU's memory; send it smaller, or see --mm-processor-kwargs"
            raise InvalidArgument(f"{image.name} {problem}", image.name) from None
        if len(encoded.rows) != rows:
            raise EngineError(
                f"the checkpoint's processor gives {image.name} {rows} tokens, but its vision tower "
                f"{len(encoded.rows)}; their settings do not belong together"
            )
        return encoded


def _trial(size: tuple[int, int]) -> Image:
    return read_image("a trial image", PIL.Image.new("RGB", size, "grey"))
