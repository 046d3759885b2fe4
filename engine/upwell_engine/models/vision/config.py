"""Which multimodal models read images here, and the little that differs between them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

PROCESSORS = {
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
    "gemma4_unified": "Gemma4UnifiedProcessor",
    "idefics3": "Idefics3Processor",
    "llava": "LlavaProcessor",
    "llava_next": "LlavaNextProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen3_5": "Qwen3VLProcessor",
    "qwen3_5_moe": "Qwen3VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "qwen3_vl_moe": "Qwen3VLProcessor",
    # Its own adds only video, and needs another package for that.
    "smolvlm": "Idefics3Processor",
}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Vision:
    config: Any
    """The whole model's, as transformers reads it."""
    token: int
    """Stands in the prompt for each row that the tower gives."""
    two_way: Collection[int] = ()
    """The layers in which an image's tokens attend to its later ones too."""
    stand_in: int | None = None
    """What the model's other tables look up in place of `token`."""

    @property
    def row_size(self) -> int:
        """Of one row in all its levels."""
        deeper = getattr(self.config.vision_config, "deepstack_visual_indexes", None) or ()
        return int(self.config.get_text_config().hidden_size * (1 + len(deeper)))


def read_vision(whole: Any) -> Vision | None:
    name, text = whole.model_type, whole.get_text_config()
    if name not in PROCESSORS or whole.vision_config is None:
        return None
    if name == "gemma3":
        return Vision(whole, whole.image_token_id, range(text.num_hidden_layers))
    if name.startswith("gemma4"):
        sliding = [index for index, kind in enumerate(text.layer_types) if kind == "sliding_attention"]
        two_way = sliding if text.use_bidirectional_attention == "vision" else ()
        return Vision(whole, whole.image_token_id, two_way, text.pad_token_id)
    return Vision(whole, whole.image_token_id)
