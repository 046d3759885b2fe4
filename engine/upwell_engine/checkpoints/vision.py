"""Whether a checkpoint has what it takes to read images, as far as its files' headers tell."""

from upwell_engine.checkpoints.source import Source
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.config import TOWERS, read_json_object
from upwell_engine.models.vision.config import PROCESSOR_FILES, PROCESSORS, Vision

VISION_TOWERS = tuple(prefix for prefix in TOWERS if "audio" not in prefix)
# How packed formats name a matrix, and plain checkpoints too.
MATRICES = ("weight", "weight_packed")


def vision_of(source: Source) -> Vision | str:
    """Or why it reads none, which is empty for a model that was never meant to."""
    model, checkpoint = source.model, source.checkpoint
    if (folder := checkpoint.path).is_file():
        return "Upwell loads no vision tower for a GGUF file"
    if not isinstance(model, Architecture) or model.vision is None:
        written = read_json_object(folder / "config.json")
        if not written.get("vision_config"):
            return ""
        if (name := written.get("model_type")) in PROCESSORS:
            return f"{name} reads images on the native path, and this one runs through transformers"
        return f"Upwell reads images for the model types {', '.join(PROCESSORS)}, and not for {name}"
    if not any((folder / file).is_file() for file in PROCESSOR_FILES):
        return f"its checkpoint has no {PROCESSOR_FILES[0]}"
    if not (in_floats := checkpoint.in_floats(VISION_TOWERS)):
        return "its checkpoint has no vision tower"
    if packed := [name for name, is_float in in_floats.items() if name.endswith(MATRICES) and not is_float]:
        return f"its vision tower must be in floats, and {packed[0]} is quantised"
    if not 0 <= model.vision.token < model.vocab_size:
        return f"its image token, {model.vision.token}, is outside its vocabulary"
    return model.vision
