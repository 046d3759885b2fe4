"""Reads tensors from single or sharded safetensors files, one at a time."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from upwell_engine.errors import LoadError
from upwell_engine.kernels.quantization import Matrix
from upwell_engine.models.config import read_json_object

# Buffers that older versions of transformers saved, and that follow from the config.
DERIVED = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
# Where a multimodal model keeps its text model.
WRAPPED = re.compile(r"^(model\.)?(language_model|text_model)\.")
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
DTYPES: dict[str, torch.dtype] = {
    **{kind: getattr(torch, name) for kind, name in FLOAT_TYPES.items()},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
}


class Extent(NamedTuple):
    """Where a tensor lies in its file."""

    path: Path
    start: int
    end: int
    shape: list[int]


class Checkpoint:
    quantization: str | None = None
    """The format's name, if the weights come quantised."""
    algorithm = ""
    """What chose the quantised weights, if the files say. The GPTQ format can hold AWQ's results."""
    keeps_fp8 = False
    """Set it for kernels that read fp8 weights. Others get them in floats."""

    def __init__(self, folder: Path, root: str) -> None:
        """Names are given without `root`, whether or not the files have it."""
        self.path = folder
        self._files = _weight_files(folder)
        self._places: dict[str, Extent] = {}
        self._types: dict[str, str] = {}
        for path in self._files:
            try:
                for stored, kind, extent in _read_header(path):
                    name = WRAPPED.sub("", stored).removeprefix(root)
                    self._places[name], self._types[name] = extent, kind
            except (OSError, SafetensorError) as error:
                raise LoadError(f"{path} is missing, cut short or damaged: {error}") from None
        self._unread = {name for name in self._places if not name.endswith(DERIVED)}
        self._conversions: dict[str, dict[str, tuple[int, int]]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def floats_of_shape(self, shape: Sequence[int]) -> list[str]:
        """The names of such tensors."""
        fitting = (name for name, extent in self._places.items() if extent.shape == list(shape))
        return [name for name in fitting if self._types[name] in FLOAT_TYPES]

    def dtype_name(self, name: str) -> str:
        return FLOAT_TYPES[self._require(name, FLOAT_TYPES)]

    def in_floats(self, prefixes: tuple[str, ...]) -> dict[str, bool]:
        """Whether each of these tensors is."""
        return {name: kind in FLOAT_TYPES for name, kind in self._types.items() if name.startswith(prefixes)}

    def read(self, name: str, *shape: int) -> Tensor:
        """In floats. A layer's matrices may be stored turned, so read those with `matrix`."""
        self._require(name, FLOAT_TYPES)
        return self._checked(name, shape)

    def matrix(self, name: str, outputs: int, inputs: int, inputs_first: bool = False) -> Matrix:
        """[outputs, inputs], and still quantised if it is stored so."""
        return self.read(name, inputs, outputs).T if inputs_first else self.read(name, outputs, inputs)

    def cache_scales(self, layer: str) -> tuple[float, float] | None:
        """Of K and V in an fp8 cache, if it has them. `layer` is the prefix of that layer's tensors."""
        return None

    def generation_config(self) -> dict[str, Any]:
        file = self.path / "generation_config.json"
        return read_json_object(file) if file.is_file() else {}

    def _require(self, name: str, types: Collection[str]) -> str:
        if name not in self._places:
            raise LoadError(f"{self.path} lacks the tensor {name}, which its config calls for")
        if self._types[name] not in types:
            raise LoadError(f"the tensor {name} is {self._types[name]}; Upwell reads {', '.join(types)}")
        return self._types[name]

    def _stored(self, name: str) -> Tensor:
        """A view of the file. Each has a mapping of its own, so dropping it gives its memory back."""
        (path, start, end, shape), dtype = self._places[name], DTYPES[self._require(name, DTYPES)]
        content = torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8)[start:]
        self._unread.discard(name)
        return (content.clone() if start % dtype.itemsize else content).view(dtype).view(shape)

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._stored(name)
        if tensor.shape != shape:
            raise LoadError(
                f"the tensor {name} is {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        return tensor

    def converted(self, name: str, how: str, bytes_before: int, bytes_after: int) -> None:
        """Notes that a matrix is not held as it is stored."""
        self._conversions.setdefault(how, {})[name] = bytes_before, bytes_after

    def conversions(self) -> list[str]:
        """A line for the log about each kind."""
        lines = []
        for how, sizes in self._conversions.items():
            before, after = (sum(column) / 2**20 for column in zip(*sizes.values(), strict=True))
            count = "1 matrix" if len(sizes) == 1 else f"{len(sizes)} matrices"
            lines.append(f"converted {count} from {how}: {after:.2f} MiB in memory, not {before:.2f} MiB")
        return lines

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self._files)

    def ignore(self, prefixes: tuple[str, ...]) -> None:
        """Lets these tensors go unread."""
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def refuse_unread(self) -> None:
        """A tensor that nothing read belongs to a feature that we would otherwise silently leave out."""
        if self._unread:
            names = ", ".join(sorted(self._unread)[:3])
            raise LoadError(f"{self.path} holds {len(self._unread)} tensors that Upwell cannot use: {names}")

    def fingerprint(self, stamp_of: Callable[[Path], int] | None = None) -> str:
        """Changes when any file does, and copies agree. The hub's cache names files by their content."""
        digest = hashlib.sha256()
        for path in sorted(self._fingerprinted()):
            target = path.resolve()
            stamp = target.name if target.parent.name == "blobs" else (stamp_of or _checksum)(target)
            digest.update(f"{path.name} {target.stat().st_size} {stamp}\n".encode())
        return digest.hexdigest()

    def _fingerprinted(self) -> set[Path]:
        return {*self._files, *self.path.glob("*.json"), *self.path.glob("*.jinja")}


def _read_header(path: Path) -> Iterator[tuple[str, str, Extent]]:
    """Each tensor's name, type and place.

    The library checks the file, but tells no offsets, and reads the whole header again for each new mapping.
    With a tensor for each expert, that would take time by the square of their number.
    """
    with safe_open(path, "pt") as checked, open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in checked.keys():  # noqa: SIM118 (the file is not iterable)
            start, end = (file.tell() + each for each in header[name]["data_offsets"])
            yield name, header[name]["dtype"], Extent(path, start, end, header[name]["shape"])


def _checksum(path: Path) -> int:
    """Not a cryptographic hash, which would take longer than loading the weights does."""
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        return sorted(folder.glob("*.safetensors"))
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict):
        raise LoadError(f"{index} has no weight_map")
    return sorted({folder / str(name) for name in shards.values()})
