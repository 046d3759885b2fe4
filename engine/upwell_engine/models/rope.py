"""Rotary position embeddings: their frequencies, and the table that the kernels read."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from upwell_engine.errors import NotNative

# The dynamic kind changes its frequencies as a sequence grows, which would outdate cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "longrope")
# The models that have M-RoPE, and how many frequencies each axis has where the config does not say.
SECTIONS = {
    "qwen2_vl": (16, 24, 24),
    "qwen2_5_vl": (16, 24, 24),
    "qwen3_vl": (24, 20, 20),
    "qwen3_5": (11, 11, 10),
}


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    """One for each pair of a head's elements that turns."""
    gain: float = 1.0
    short: tuple[int, Tensor] | None = None
    """LongRoPE's original context, and its frequencies for no more than that."""
    axes: Tensor | None = None
    """With M-RoPE, whether each frequency follows a token's time (0), height (1) or width (2)."""

    def table(self, positions: int) -> Tensor:
        """As `Attention.rope`. One set of frequencies serves every sequence, so cached keys stay right."""
        frequencies = self.short[1] if self.short and positions <= self.short[0] else self.frequencies
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.gain)

    def rows(self, table: Tensor, positions: Tensor) -> Tensor:
        """A table with a row for each of `positions` [3, T], whose values are those of `table`."""
        assert self.axes is not None
        return table.gather(0, positions.T.long()[:, self.axes.repeat(2).to(table.device, non_blocking=True)])


def rope_settings(config: Any) -> dict[str | None, dict[str, Any]]:
    """For each type of layer that has its own, or else for None."""
    settings = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in settings:
        return {None: settings}
    return {kind: each for kind, each in settings.items() if kind in config.layer_types}


def read_ropes(config: Any) -> tuple[Rope, ...]:
    ropes = {
        kind: _with_axes(_read(config, kind, settings), config.model_type, settings)
        for kind, settings in rope_settings(config).items()
    }
    kinds = [None] * config.num_hidden_layers if None in ropes else config.layer_types
    return tuple(ropes[kind] for kind in kinds)


def _with_axes(rope: Rope, name: str, settings: dict[str, Any]) -> Rope:
    if not (default := next((each for key, each in SECTIONS.items() if name.startswith(key)), None)):
        return rope
    sections, index = (
        torch.tensor(settings.get("mrope_section", default)),
        torch.arange(len(rope.frequencies)),
    )
    if name.startswith("qwen2"):
        return replace(rope, axes=torch.bucketize(index, sections.cumsum(0), right=True) % 3)
    # From Qwen3 on the axes take turns, and time has what is left.
    return replace(rope, axes=torch.where(index < 3 * sections[index % 3], index % 3, 0))


def _read(config: Any, kind: str | None, settings: dict[str, Any]) -> Rope:
    if settings["rope_type"] not in ROPE_TYPES:
        raise NotNative.option("rope_type", settings["rope_type"], ROPE_TYPES)
    if settings["rope_type"] == "longrope":
        original, read = settings["original_max_position_embeddings"], ROPE_INIT_FUNCTIONS["longrope"]
        (short, _), (long, gain) = (read(config, seq_len=original + more, layer_type=kind) for more in (0, 1))
        return Rope(long, gain, (original, short))
    if settings["rope_type"] != "default":
        return Rope(*ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, layer_type=kind))
    own = config.per_layer_config[kind] if kind else config
    head_dim = getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads
    width = int(head_dim * settings.get("partial_rotary_factor", 1))
    return Rope(1.0 / settings["rope_theta"] ** (torch.arange(0, width, 2).float() / width))


def read_context(config: Any) -> int:
    """Model cards say to turn YaRN on by its factor, and to leave `max_position_embeddings` alone."""
    stretched = [
        int(settings["original_max_position_embeddings"] * (settings["factor"] or 1))
        for settings in rope_settings(config).values()
        if settings["rope_type"] == "yarn"
    ]
    return max([config.max_position_embeddings, *stretched])
