"""A GGUF file's tensors, under the names and in the order that Hugging Face gives them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import gguf
import numpy as np
import torch
from torch import Tensor

from upwell_engine.checkpoints.checkpoint import FLOAT_TYPES, Checkpoint
from upwell_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from upwell_engine.checkpoints.gguf.config import LONGROPE_FACTORS, read_config
from upwell_engine.checkpoints.gguf.header import Header
from upwell_engine.checkpoints.gguf.layout import Layout, Place
from upwell_engine.checkpoints.gguf.vocabulary import end_tokens
from upwell_engine.errors import LoadError
from upwell_engine.kernels.quantization import Matrix, Quantized, dense, row_slices, stack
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
        model = build_architecture(read_config(header), self.path, end_tokens(header))
        # The converter has added the offset to each norm that has one.
        self.model: Architecture = replace(model, norm_offset=0.0)
        self._files = sorted({self.path, *(entry.path for entry in self._entries.values())})
        self._unread, self._conversions = set(self._entries), {}
        self._mappings: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
        self._layout = Layout(architecture := header.get("general.architecture", str), model, self._entries)
        drafting = range(model.layers, header.get(f"{architecture}.block_count", int))
        unused = (
            self._layout.place(f"{prefix}{part}.weight").name
            for prefix in model.unused
            for part in ("proj", "norm")
        )
        self.ignore((*unused, *(f"blk.{index}." for index in drafting)))
        if architecture == "phi3":
            self.ignore(tuple(LONGROPE_FACTORS.values()))
        sizes: Counter[str] = Counter()
        for name, entry in self._entries.items():
            if name in self._unread and entry.type not in FLOAT_TYPES and entry.type not in BLOCK_TYPES:
                raise LoadError(
                    f"the tensor {name} in {self.path} is {entry.type}; "
                    f"Upwell reads {', '.join([*FLOAT_TYPES, *BLOCK_TYPES])}"
                )
            # Routers and convolutions are in float32 whatever the model's type.
            if len(entry.shape) > 1 and not any(each in name for each in ("ffn_gate_inp", "conv1d", ".bias")):
                sizes[entry.type] += entry.size
        commonest = [kind for kind, _ in sizes.most_common()]
        # With no float matrix to go by, a GPU's activations get the type that cannot overflow.
        self._dtype_name = next((FLOAT_TYPES[kind] for kind in commonest if kind in FLOAT_TYPES), "bfloat16")
        if quantized := [kind for kind in commonest if kind in BLOCK_TYPES]:
            self.quantization = FILE_TYPES.get(header.get("general.file_type", int, -1), quantized[0])
            self.algorithm = header.get("upwell.algorithm", str, "")
        if ROPE_DIVISORS in self._entries:
            self._divide_frequencies()

    def _divide_frequencies(self) -> None:
        """Of the layers that have no window."""
        model = self.model
        full = {rope for rope, window in zip(model.ropes, model.windows, strict=True) if rope and not window}
        divided: dict[Any, Any] = {
            rope: replace(
                rope, frequencies=rope.frequencies / self.read(ROPE_DIVISORS, len(rope.frequencies))
            )
            for rope in full
        }
        self.model = replace(model, ropes=tuple(divided.get(rope, rope) for rope in model.ropes))

    def __contains__(self, name: str) -> bool:
        return self._layout.place(name).name in self._entries

    def floats_of_shape(self, shape: Sequence[int]) -> list[str]:
        """None, since they have other names here."""
        return []

    def dtype_name(self, name: str) -> str:
        return self._dtype_name

    def read(self, name: str, *shape: int) -> Tensor:
        place = self._layout.place(name)
        tensor = dense(self._load(place, shape)).view(shape)
        return tensor.neg().log() if place.kind == "ssm_a" else tensor  # The file has -exp(A_log).

    def matrix(self, name: str, outputs: int, inputs: int, inputs_first: bool = False) -> Matrix:
        return self._load(self._layout.place(name), (outputs, inputs))

    def generation_config(self) -> dict[str, Any]:
        keys = {name: f"general.sampling.{SAMPLING_KEYS.get(name, name)}" for name in NEUTRAL_SAMPLING}
        given = {name: self._metadata.get(key) for name, key in keys.items()}
        # Written in float32, 0.95 would read as 0.949999988.
        return {name: round(each, 6) if isinstance(each, float) else each for name, each in given.items()}

    def _load(self, place: Place, shape: tuple[int, ...]) -> Matrix:
        """[rows, all else]."""
        rows, kind = self._rows(place, shape), self._entries[place.name].type
        if (order := self._layout.row_order(place.kind, len(rows))) is not None:
            rows = rows[order]
        matrix: Matrix
        if kind in FLOAT_TYPES:
            matrix = rows.view(getattr(torch, FLOAT_TYPES[kind]))
        else:
            unpack, bits = BLOCK_TYPES[kind]
            blocks = rows.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]))
            matrix = stack((unpack(blocks[part]) for part in row_slices(len(rows), shape[-1])), len(rows))
            if matrix.bits != bits:
                how = f"{kind} to {matrix.bits}-bit codes, exactly"
                self.converted(str(place), how, rows.numel(), matrix.nbytes)
        runs = self._layout.input_order(place.kind)
        return matrix if runs is None else with_inputs_in_order(matrix, runs.tolist())

    def _rows(self, place: Place, shape: tuple[int, ...]) -> Tensor:
        """Their bytes."""
        if (entry := self._entries.get(place.name)) is None:
            raise LoadError(f"{self.path} lacks the tensor {place.name}, which its metadata calls for")
        stored = entry.shape if place.expert is None else entry.shape[1:]
        is_part = place.start is not None and bool(stored) and stored[0] > shape[0]
        fits = [size for size in stored[is_part:] if size != 1] == [
            size for size in shape[is_part:] if size != 1
        ]
        if (
            not fits
            or (place.expert or 0) >= entry.shape[0]
            or (entry.type in BLOCK_TYPES and len(shape) != 2)
        ):
            raise LoadError(
                f"the tensor {place.name} is {entry.type} {list(entry.shape)}, "
                f"but the metadata implies {list(shape)}"
            )
        self._unread.discard(place.name)
        # Dropping a mapping gives its memory back. Experts share it, to save descriptors.
        if (mapping := self._mappings.get(place.name)) is None:
            mapping = self._mappings[place.name] = np.memmap(
                entry.path, np.uint8, "c", entry.start, entry.size
            )
        content = torch.from_numpy(mapping)
        if place.expert is not None:
            content = content.view(entry.shape[0], -1)[place.expert]
        if is_part:
            return content.view(stored[0], -1).narrow(0, (place.start or 0) * shape[0], shape[0])
        return content.view(shape[0] if shape else 1, -1)

    def _fingerprinted(self) -> set[Path]:
        return set(self._files)


def with_inputs_in_order(matrix: Matrix, runs: list[int]) -> Matrix:
    """Moves equal runs of inputs. A block that spans two becomes two blocks with the same factors."""
    size = matrix.shape[1] // len(runs)
    if not (isinstance(matrix, Quantized) and matrix.can_split_inputs(size)):
        return dense(matrix).unflatten(1, (-1, size))[:, runs].flatten(1)
    parts = [matrix.narrow(1, run * size, size) for run in runs]
    arrays: dict[str, Any] = {
        name: torch.cat([part.arrays[name] for part in parts], dim=1) for name in matrix.arrays
    }
    return replace(parts[0], **arrays, shape=matrix.shape)
