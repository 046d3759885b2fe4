"""A GGUF file's tensors, under the names and in the order that Hugging Face gives them."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from upwell_engine.checkpoints.checkpoint import FLOAT_TYPES, Checkpoint
from upwell_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from upwell_engine.checkpoints.gguf.config import read_config
from upwell_engine.checkpoints.gguf.header import Entry, Header
from upwell_engine.checkpoints.gguf.vocabulary import end_tokens
from upwell_engine.errors import LoadError
from upwell_engine.kernels.quantization import Matrix, dense, row_slices, stack
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.config import build_architecture
from upwell_engine.request import NEUTRAL_SAMPLING

ROPE_DIVISORS = "rope_freqs.weight"
SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
"""Where GGUF's name is not ours."""
FILE_TYPES = {kind.value: kind.name.removeprefix("MOSTLY_") for kind in gguf.LlamaFileType}


class GgufCheckpoint(Checkpoint):
    def __init__(self, header: Header) -> None:
        self.path, self._entries, self._metadata = header.path, header.tensors, header.metadata
        self.model: Architecture = build_architecture(read_config(header), self.path, end_tokens(header))
        self._files = sorted({self.path, *(entry.path for entry in self._entries.values())})
        self._unread, self._conversions = set(self._entries), {}
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.model.name.upper()], self.model.layers)
        sizes: Counter[str] = Counter()
        for name, entry in self._entries.items():
            if entry.type not in FLOAT_TYPES and entry.type not in BLOCK_TYPES:
                raise LoadError(
                    f"the tensor {name} in {self.path} is {entry.type}; "
                    f"Upwell reads {', '.join([*FLOAT_TYPES, *BLOCK_TYPES])}"
                )
            if len(entry.shape) == 2:
                sizes[entry.type] += entry.size
        commonest = [kind for kind, _ in sizes.most_common()]
        # With no float matrix to go by, a GPU's activations get the type that cannot overflow.
        self._dtype_name = next((FLOAT_TYPES[kind] for kind in commonest if kind in FLOAT_TYPES), "bfloat16")
        if quantized := [kind for kind in commonest if kind in BLOCK_TYPES]:
            self.quantization = FILE_TYPES.get(header.get("general.file_type", int, -1), quantized[0])
        if ROPE_DIVISORS in self._entries and (rope := self.model.ropes[0]):
            divisors = self.read(ROPE_DIVISORS, self.model.head_dim // 2)
            rope = replace(rope, frequencies=rope.frequencies / divisors)
            self.model = replace(self.model, ropes=(rope,) * self.model.layers)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._entries

    def dtype_name(self, name: str) -> str:
        return self._dtype_name

    def read(self, name: str, *shape: int) -> Tensor:
        return dense(self._load(name, shape))

    def matrix(self, name: str, outputs: int, inputs: int, inputs_first: bool = False) -> Matrix:
        return self._load(name, (outputs, inputs))

    @property
    def sampling(self) -> dict[str, Any]:
        keys = {name: f"general.sampling.{SAMPLING_KEYS.get(name, name)}" for name in NEUTRAL_SAMPLING}
        given = {name: self._metadata.get(key) for name, key in keys.items()}
        # Written in float32, 0.95 would read as 0.949999988.
        return {name: round(each, 6) if isinstance(each, float) else each for name, each in given.items()}

    def _stored_name(self, name: str) -> str:
        for spelling in (self.model.family.root + name, name):
            if found := self._names.get_name(spelling, try_suffixes=(".weight", ".bias")):
                return found
        return name

    def _load(self, name: str, shape: tuple[int, ...]) -> Matrix:
        name = self._stored_name(name)
        if name not in self._entries:
            raise LoadError(f"{self.path} lacks the tensor {name}, which its metadata calls for")
        entry = self._entries[name]
        if entry.shape != shape or (entry.type in BLOCK_TYPES and len(shape) != 2):
            raise LoadError(
                f"the tensor {name} is {entry.type} {list(entry.shape)}, "
                f"but the metadata implies {list(shape)}"
            )
        self._unread.discard(name)
        rows = _mapped(entry).view(shape[0], -1)
        if self.model.name == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # llama.cpp's rope pairs neighbours in this architecture, and ours pairs a head's two halves.
            rows = rows.unflatten(0, (-1, self.model.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        if entry.type in FLOAT_TYPES:
            return rows.view(getattr(torch, FLOAT_TYPES[entry.type])).view(shape)
        unpack, bits = BLOCK_TYPES[entry.type]
        blocks = rows.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.type]][1]))
        matrix = stack((unpack(blocks[part]) for part in row_slices(*shape)), shape[0])
        if matrix.bits != bits:
            self.converted(
                name, f"{entry.type} to {matrix.bits}-bit codes, exactly", entry.size, matrix.nbytes
            )
        return matrix

    def _fingerprinted(self) -> set[Path]:
        return set(self._files)


def _mapped(entry: Entry) -> Tensor:
    """A mapping of its own, so that dropping it gives its memory back."""
    return torch.from_numpy(np.memmap(entry.path, np.uint8, "c", entry.start, entry.size))
