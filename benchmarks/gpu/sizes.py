"""All that tells a real run from a tiny one."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sizes:
    """The defaults are Llama-3.1-8B's, and the real workloads'."""

    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    mlp: int = 14336
    vocabulary: int = 128256
    context: int = 131072
    settings: dict[str, Any] = field(default_factory=dict)
    """The engine's."""

    short: int = 200
    prefill: int = 8192
    long: int = 32768
    """Three lengths of prompt."""
    steps: int = 48
    """Of decoding, that are checked or timed."""
    repeats: int = 3
    streams: int = 256
    neighbours: int = 64
    median: int = 140
    """Of the streams' prompts and replies. The means come to about 220, near ShareGPT's."""
    window: float = 5
    """Seconds for which the streams are timed."""

    matrix: int = 8192
    launches: int = 20
    """The most in one timing of a kernel."""
    candidates: int = 60
    """The most that are tried for one tile."""
    transformers_blocks: int = 960
    """Of 256 tokens. They hold every stream, and leave 80 GB room for its attention's copies and masks."""

    @property
    def hidden(self) -> int:
        return self.heads * self.head_dim

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """A layer's, as (outputs, inputs)."""
        hidden, qkv = self.hidden, (self.heads + 2 * self.kv_heads) * self.head_dim
        return [(qkv, hidden), (hidden, hidden), (2 * self.mlp, hidden), (hidden, self.mlp)]


SIZES = {
    "full": Sizes(),
    "tiny": Sizes(
        layers=2,
        heads=2,
        kv_heads=1,
        head_dim=16,
        mlp=32,
        vocabulary=272,
        context=64,
        settings={"max_num_seqs": 4, "max_num_batched_tokens": 6},
        short=2,
        prefill=8,
        long=18,
        steps=2,
        repeats=1,
        streams=2,
        neighbours=1,
        median=2,
        window=0,
        matrix=16,
        launches=1,
        candidates=2,
        transformers_blocks=8,
    ),
}
