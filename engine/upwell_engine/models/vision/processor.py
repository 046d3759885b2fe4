"""The checkpoint's own processor, on Pillow alone: pixels for the tower, and the text for an image."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from upwell_engine.chat.placeholders import Layout, Placeholder
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.images import Image
from upwell_engine.models.vision.config import PROCESSORS, Vision
from upwell_engine.text.pretrained import load_tokenizer


class Processor:
    """For one thread at a time."""

    def __init__(self, folder: Path, vision: Vision, options: Mapping[str, Any]) -> None:
        """`options` replace those in the image processor's config."""
        self._token, name = vision.token, vision.config.model_type
        own = getattr(transformers, PROCESSORS[name])
        # It would insist on a video processor, and each of those needs torchvision.
        lenient: Any = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
        written = own.get_processor_dict(folder)[0]
        taken = inspect.signature(own.__init__).parameters
        parts = dict.fromkeys(own.get_attributes()) | {
            "tokenizer": load_tokenizer(folder),
            "image_processor": _image_processor(folder, name, options),
        }
        self._processor = lenient(**{key: written[key] for key in taken if key in written} | parts)
        token, spell = self._processor.image_token, self._processor.tokenizer.convert_ids_to_tokens
        marks = [getattr(vision.config, f"vision_{end}_token_id", None) for end in ("start", "end")]
        self.placeholder = Placeholder(token, token.join("" if at is None else spell(at) for at in marks))

    def __call__(self, image: Image) -> tuple[Layout, dict[str, Any]]:
        """With what the tower takes."""
        picture = image.decode()
        try:
            inputs = self._processor(
                images=[picture],
                text=[self.placeholder.token],
                add_special_tokens=False,
                return_tensors="pt",
                return_text_replacement_offsets=True,
                return_mm_token_type_ids=True,
            )
        except Exception as error:  # Each processor has limits of its own.
            raise InvalidArgument(
                f"the model's processor rejects {image.name}: {error}", image.name
            ) from None
        ((replaced,),) = inputs.pop("text_replacement_offsets")
        return Layout(replaced["replacement"], int((inputs["input_ids"] == self._token).sum())), dict(inputs)


def _image_processor(folder: Path, name: str, options: Mapping[str, Any]) -> Any:
    if name.startswith("qwen"):
        # Many fine-tunes name a class that transformers has since dropped.
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder, **options)
    elif name == "gemma4_unified":
        # Its own needs torchvision. It makes Gemma 4's patches, and joins each square of them into one.
        processor = transformers.Gemma4ImageProcessorPil.from_pretrained(folder, **options)
        processor.patch_size *= processor.pooling_kernel_size
        processor.pooling_kernel_size = 1
    else:
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", **options)
    if unknown := sorted(options.keys() - (known := processor.valid_kwargs.__annotations__.keys())):
        raise LoadError(
            f"mm_processor_kwargs has {unknown[0]}, but the settings are {', '.join(sorted(known))}"
        )
    return processor
