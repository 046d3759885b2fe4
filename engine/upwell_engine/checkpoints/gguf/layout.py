"""Where llama.cpp's converter puts each of Hugging Face's tensors, and how it reorders their rows."""

import re
from collections.abc import Collection
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from upwell_engine.models.architecture import Architecture

# Names within a layer that the `gguf` library's maps lack, since the converter changes them first.
RENAMED = {
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
    "self_attn.sinks": "attn_sinks.weight",
}
EXPERT = re.compile(r"layers\.(\d+)\.(?:mlp\.)?experts\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
MIXTRAL = re.compile(r"(?<=\d\.)w([123])(?=\.weight$)")
# A tensor that may lie within a joined one: that one, and its start there, counted in its own rows.
JOINED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}
# Their rope pairs neighbours, and ours pairs a head's two halves.
PAIRS_NEIGHBOURS = ("llama", "granite", "smollm3")
# Their linear attention's value heads take the key heads in turn, and ours are grouped by key head.
TILES_VALUE_HEADS = ("qwen35", "qwen35moe")
ENDS_IN_VALUES = ("attn_qkv", "attn_gate", "ssm_conv1d")
ROW_PER_VALUE_HEAD = ("ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt")


class Place(NamedTuple):
    name: str
    """Of the stored tensor."""
    kind: str
    """Such as `attn_q`."""
    expert: int | None = None
    start: int | None = None
    """As in JOINED."""


class Layout:
    def __init__(self, architecture: str, model: Architecture, stored: Collection[str]) -> None:
        self._architecture, self._model, self._stored = architecture, model, stored
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(kinds[architecture], model.layers)

    def place(self, name: str) -> Place:
        name = name.replace(".block_sparse_moe.", ".mlp.")
        name = MIXTRAL.sub(lambda found: ("gate_proj", "down_proj", "up_proj")[int(found[1]) - 1], name)
        expert, within = None, re.fullmatch(r"layers\.(\d+)\.(.*)", name)
        if found := EXPERT.fullmatch(name):
            name, expert = f"blk.{found[1]}.ffn_{found[3]}_exps.{found[4]}", int(found[2])
        elif within and within[2] in RENAMED:
            name = f"blk.{within[1]}.{RENAMED[within[2]]}"
        else:
            spellings = (self._model.family.root + name, name)
            mapped = (self._names.get_name(each, try_suffixes=(".weight", ".bias")) for each in spellings)
            name = next(filter(None, mapped), name)
        kind = name.split(".")[2] if name.startswith("blk.") else name
        if name not in self._stored and kind in JOINED:
            whole, start = JOINED[kind]
            if (joined := name.replace(kind, whole)) in self._stored:
                return Place(joined, kind, expert, start)
        return Place(name, kind, expert)

    def row_order(self, kind: str, rows: int) -> Tensor | None:
        """The stored row for each of ours, if they differ."""
        if self._architecture in PAIRS_NEIGHBOURS and kind in ("attn_q", "attn_k"):
            return torch.arange(rows).view(-1, self._model.head_dim // 2, 2).mT.flatten()
        if (heads := self._value_heads()) is not None and kind in (*ENDS_IN_VALUES, *ROW_PER_VALUE_HEAD):
            size = self._model.config.linear_value_head_dim if kind in ENDS_IN_VALUES else 1
            others, values = torch.arange(rows).tensor_split([rows - len(heads) * size])
            return torch.cat([others, values.view(-1, size)[heads].flatten()])
        return None

    def input_order(self, kind: str) -> Tensor | None:
        """The same for equal runs of a matrix's inputs."""
        return self._value_heads() if kind == "ssm_out" else None

    def _value_heads(self) -> Tensor | None:
        config = self._model.config
        if self._architecture not in TILES_VALUE_HEADS:
            return None
        tiled = torch.arange(config.linear_num_value_heads).view(-1, config.linear_num_key_heads)
        return tiled.T.flatten() if len(tiled) > 1 else None
