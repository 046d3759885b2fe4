"""The checkpoint's own vision tower and projector, from transformers, without its language model."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from upwell_engine.errors import LoadError
from upwell_engine.models.vision.config import Vision
from upwell_engine.models.vision.rows import Encoded
from upwell_engine.models.wrapped.config import quietly

OTHER_PARTS = ("language_model", "text_model", "audio_tower", "embed_audio")


class Tower:
    def __init__(self, folder: Path, vision: Vision, device: torch.device, dtype: torch.dtype) -> None:
        config = copy.deepcopy(vision.config)
        whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]

        def build(self: Any, *arguments: Any, **options: Any) -> None:
            whole.__init__(self, *arguments, **options)
            # They have no memory yet.
            self.lm_head, self.all_tied_weights_keys = None, {}
            self._keys_to_ignore_on_load_unexpected = {".*"}
            for name in OTHER_PARTS:
                setattr(self.model, name, None)

        # transformers translates older checkpoints' names by the name and the module of the class.
        members = {"__init__": build, "__module__": whole.__module__, "tie_weights": lambda *_, **__: None}
        partial: Any = type(whole.__name__, (whole,), members)
        with quietly():
            network, report = partial.from_pretrained(
                folder, config=config, dtype=dtype, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise LoadError(f"the checkpoint lacks the tensor {missing[0]}")
        self._model, self._device, self._dtype = network.model.to(device).eval(), device, dtype
        self._arguments = inspect.signature(self._model.get_image_features).parameters

    @torch.inference_mode()
    def __call__(self, inputs: dict[str, Any]) -> Encoded:
        """Takes one image, always alone, so that its bits depend on no other."""
        taken = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if name in self._arguments
        }
        features = self._model.get_image_features(**taken, return_dict=True)
        levels = [features.pooler_output, *(getattr(features, "deepstack_features", None) or ())]
        rows = torch.stack([_flat(level) for level in levels], dim=1).cpu()
        if not hasattr(self._model, "get_rope_index"):
            return Encoded(rows, None)
        ids = inputs["input_ids"]
        positions, _ = self._model.get_rope_index(
            ids, mm_token_type_ids=torch.ones_like(ids), image_grid_thw=inputs["image_grid_thw"]
        )
        return Encoded(rows, positions[:, 0].int().numpy())


def _flat(features: Any) -> Tensor:
    return torch.cat(
        [each.flatten(0, -2) for each in ([features] if isinstance(features, Tensor) else features)]
    )
