"""`upwell.json`, which says what an exported model version is. Every earlier format must keep loading."""

from pathlib import Path
from typing import Literal

import msgspec

from upwell_engine.errors import LoadError
from upwell_engine.pixels import Preprocessing

FORMAT_VERSION = 2
MASK = "attention_mask"
POOLING_MASK = "pooling_mask"
# In a mask, marks the places that only square off a batch of texts. They are never computed.
FILLER = -1


class Tensor(msgspec.Struct):
    name: str
    dtype: str
    shape: list[int | str]  # A string names a dynamic axis.
    bound: int | None = None  # Values lie in range(bound).
    default: Literal["zeros", "ones", "positions", "empty"] | None = None
    pad: int = 0


class Network(msgspec.Struct, tag_field="role", tag="network"):
    format: Literal["onnx", "torchscript"]
    file: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    batched: bool  # Requests may share a run: every tensor starts with rows that do not affect each other.
    padded_axes: list[str] = []  # Masked padding at the end of these changes no answer.
    max_sizes: dict[str, int] = {}
    axis_sums: dict[str, list[str]] = {}
    provider: Literal["auto", "cpu", "cuda", "tensorrt"] = "auto"
    attention_heads: int = 0  # Where they are known.
    row_by_row: bool = False  # Rows are independent in the source, but would share int8 scales.

    def __post_init__(self) -> None:
        # Format 1 had no such field, and only dynamic int8 gave this pair.
        self.row_by_row |= bool(self.padded_axes) and not self.batched


class Prompt(msgspec.Struct):
    parts: list[str]  # What comes before, between and after the texts.
    unpooled: int = 0  # How many of the first tokens pooling leaves out.
    ending: list[int] = []  # Tokens that end even a truncated row.


class Tokenize(msgspec.Struct, tag_field="role", tag="tokenize"):
    file: str
    pad_id: int
    pad_mask: int
    inputs: list[str] = msgspec.field(default_factory=lambda: ["text"])
    # By name. The default's is empty.
    prompts: dict[str, Prompt] = msgspec.field(default_factory=lambda: {"": Prompt(["", ""])})
    templated: bool = False  # A row is one string, which spells its own special tokens.
    strip: bool = False
    type_ids: bool = True


class Preprocess(msgspec.Struct, tag_field="role", tag="preprocess"):
    plan: Preprocessing


class Classify(msgspec.Struct, tag_field="role", tag="classify"):
    labels: list[str]
    activation: Literal["softmax", "sigmoid", "tanh", "none"]


class _Header(msgspec.Struct):
    format_version: int


def read_manifest(folder: Path) -> Network | Tokenize | Preprocess | Classify:
    path = folder / "upwell.json"
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise LoadError(
                f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade Upwell."
            )
        return msgspec.json.decode(content, type=Network | Tokenize | Preprocess | Classify)
    except (OSError, msgspec.DecodeError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from error
