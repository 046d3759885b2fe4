"""The places in a model where LoRA adapters apply."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from upwell_engine.errors import LoadError
from upwell_engine.kernels.adapters import Adapted, AdapterTable, Lora, bytes_of, placed_together
from upwell_engine.kernels.interface import Kernels

# What PEFT, trainers and a model's own classes put around the name of a layer.
_WRAPPERS = re.compile(
    r"^((base_model|model|module|language_model|text_model|transformer|_orig_mod)\.)+"
    r"|(_checkpoint|_fsdp)_wrapped_module\."
)


def plain_name(module: str) -> str:
    """Such as `layers.0.mlp.up_proj`."""
    return _WRAPPERS.sub("", module)


class Piece(NamedTuple):
    """What one of our linear layers holds of one of the checkpoint's."""

    module: str
    shape: tuple[int, int]
    """The checkpoint's (outputs, inputs)."""
    rows: Tensor
    columns: slice = slice(None)

    def narrow(self, dimension: int, start: int, length: int) -> "Piece":
        """As the matrix's."""
        if dimension == 0:
            return self._replace(rows=self.rows[start : start + length])
        return self._replace(columns=slice(start, start + length))

    def of(self, loras: Mapping[str, Lora]) -> Lora | None:
        lora = loras.get(plain_name(self.module))
        if lora is None or len(self.rows) == 0:
            return None
        return Lora(lora.down[:, self.columns], lora.up[self.rows], lora.scale)


class AdapterSites:
    """One rank's linear layers add themselves as they load, and ask it what to add as they run."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._sites: list[tuple[AdapterTable, Sequence[Piece]]] = []
        self.shapes: dict[str, tuple[int, int]] = {}
        """Of each module that an adapter may change, by its plain name."""
        self.slots: Tensor | None = None
        """The adapter of each row that the forward pass is now working on. None if no row has one."""

    def add(self, pieces: Sequence[Piece], gated: bool = False, padding: int = 0) -> AdapterTable:
        """A layer whose outputs are those of `pieces`, and then `padding` more."""
        sizes, inputs = [len(each.rows) for each in pieces], range(pieces[0].shape[1])[pieces[0].columns]
        table = self._kernels.new_adapter_table([*sizes, padding] if padding else sizes, len(inputs), gated)
        self._sites.append((table, pieces))
        self.shapes |= {plain_name(each.module): each.shape for each in pieces}
        return table

    def at(self, table: AdapterTable, slots: Tensor | None = None) -> Adapted | None:
        """For `Kernels.linear`. `slots` are those of other rows than the present ones."""
        return None if self.slots is None else Adapted(table, self.slots if slots is None else slots)

    def install(self, slot: int, loras: Mapping[str, Lora], room: float) -> int:
        """Takes plain names. Returns the bytes used. Steps may run meanwhile, if none uses `slot`."""
        parts = ((table, [piece.of(loras) for piece in pieces]) for table, pieces in self._sites)
        packed = {table: table.pack(own) for table, own in parts if any(own)}
        if (size := bytes_of([*packed.values()])) > room:
            raise LoadError(
                f"it takes {size / 2**20:.1f} MiB, and only {room / 2**20:.1f} of lora_memory_gb are free; "
                "remove another adapter, or raise that"
            )
        placed = placed_together([*packed.values()], self._kernels.new_adapter_memory)
        for table, weights in zip(packed, placed, strict=True):
            table.set(slot, weights)
        return size

    def remove(self, slot: int) -> None:
        for table, _ in self._sites:
            table.clear(slot)
