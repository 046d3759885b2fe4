"""What models are built of: parts that declare their tensors when made, and then load and run themselves."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Kernels
from upwell_engine.kernels.quantization import Matrix, Quantized
from upwell_engine.models.adapters import AdapterSites, Piece
from upwell_engine.parallel.group import ALONE, Group

Kind = TypeVar("Kind", bound="Part")


class StoredTensors(Protocol):
    """A checkpoint. It gives views of mapped files, so a rank copies only what it keeps."""

    def __contains__(self, name: str) -> bool: ...
    def read(self, name: str, *shape: int) -> Tensor: ...
    def matrix(self, name: str, outputs: int, inputs: int, inputs_first: bool = False) -> Matrix: ...
    def converted(self, name: str, how: str, bytes_before: int, bytes_after: int) -> None: ...


@dataclass(frozen=True)
class WeightLoader:
    checkpoint: StoredTensors
    kernels: Kernels
    dtype: torch.dtype
    context: int
    """The most positions that a sequence will have."""
    group: Group = ALONE
    prefix: str = ""
    inputs_first: bool = False
    shared: dict[Any, Any] = field(default_factory=dict)
    """Tables that several layers use, by what they are made from."""
    pieces: dict[str, Piece] = field(default_factory=dict)
    """Where the projections lie that `unfused` has added."""

    @property
    def adapters(self) -> AdapterSites:
        sites: AdapterSites = self.shared.setdefault(AdapterSites, AdapterSites(self.kernels))
        return sites

    def piece(self, name: str, outputs: int, inputs: int) -> Piece:
        """What an adapter knows `matrix` as."""
        module = self.prefix + name
        return self.pieces.get(module) or Piece(module, (outputs, inputs), torch.arange(outputs))

    def read(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(self.prefix + name, *shape)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self.checkpoint.matrix(f"{self.prefix}{name}.weight", outputs, inputs, self.inputs_first)

    def cast(self, matrix: Matrix) -> Matrix:
        return matrix if isinstance(matrix, Quantized) else matrix.to(self.dtype)


class Part:
    """Holds other parts as attributes, alone or in lists. Its shape, size and loading follow from theirs."""

    def children(self) -> Iterator["Part"]:
        for value in vars(self).values():
            held = value if isinstance(value, list) else [value]
            yield from (each for each in held if isinstance(each, Part))

    def find(self, kind: type[Kind]) -> Iterator[Kind]:
        """At any depth, in the order in which they were made."""
        for child in self.children():
            yield from [child] if isinstance(child, kind) else child.find(kind)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors, by their names within the layer. A matrix is [outputs, inputs]."""
        return {name: shape for child in self.children() for name, shape in child.shapes().items()}

    def load(self, loader: WeightLoader) -> None:
        self.kernels, self.group, self.adapters = loader.kernels, loader.group, loader.adapters
        for child in self.children():
            child.load(loader)
