"""How the kernels cut up their work. `tiles.json` holds a `Tiles` for each compute capability that has one.

A sweep writes its best in the same form. To take them up, add its entry to `tiles.json`, or name its file
in UPWELL_GPU_TILES.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from upwell_engine.errors import LoadError
from upwell_engine.kernels.gpu.hardware import Gpu


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    """Looking up a page takes stages of its own, so fewer than 5 leave one buffer and prefetch nothing."""
    programs: int
    """For each multiprocessor: long sequences are split until there are about this many. 0 never splits."""


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    """Under 16 for each warp, several warps unpack the same weights."""
    inputs: int
    warps: int
    stages: int
    programs: int
    """For each multiprocessor: the inputs are split until there are about this many. 0 never splits."""


class Tiles(NamedTuple):
    decode: AttentionTile
    """For each sequence whose new tokens fit in one such tile."""
    prefill: AttentionTile
    matmul: dict[int, MatmulTile]
    """By the most rows that each is for. The last takes any number."""

    def for_rows(self, rows: int) -> MatmulTile:
        return self.matmul[min((most for most in self.matmul if rows <= most), default=max(self.matmul))]

    def as_json(self) -> dict[str, Any]:
        matmul = {str(most): tile._asdict() for most, tile in sorted(self.matmul.items())}
        return {"decode": self.decode._asdict(), "prefill": self.prefill._asdict(), "matmul": matmul}


def tiles_for(gpu: Gpu) -> Tiles:
    known = _read(Path(__file__).with_suffix(".json"))
    if tuned := os.environ.get("UPWELL_GPU_TILES"):
        known |= _read(Path(tuned))
    # A later GPU may have less shared memory than an earlier one. The tiles for 75 and 80 ask for the least.
    return known.get(gpu.capability) or known[75 if gpu.is_before_ampere else 80]


def _read(path: Path) -> dict[int, Tiles]:
    try:
        return {
            int(capability): Tiles(
                AttentionTile(**entry["decode"]),
                AttentionTile(**entry["prefill"]),
                {int(most): MatmulTile(**tile) for most, tile in entry["matmul"].items()},
            )
            for capability, entry in json.loads(path.read_bytes()).items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"cannot read GPU tiles from {path}: {type(error).__name__}: {error}") from None
