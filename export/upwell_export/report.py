from dataclasses import dataclass
from pathlib import Path

from upwell_export.check import Agreement

METHODS = {"export": "torch.export", "trace": "torch.jit.trace", "script": "torch.jit.script"}


@dataclass(frozen=True)
class Report:
    """What an export wrote, and how it compares with its source."""

    name: str
    version: int
    artifact: Path
    size: int  # Bytes, with any external data.
    method: str  # "export", "trace", "script", "tf2onnx" or "copy".
    models: list[str]
    shapes: list[list[int]]  # Of the first input. The traced shape comes first.
    outputs: list[Agreement]
    latency_ms: dict[str, float]  # p50, p95 and p99, at the traced shape.
    tokens: tuple[int, int] | None  # A causal LM's greedy tokens: those that match the source's, and all.
    notes: list[str]

    def __str__(self) -> str:
        cache = [each for each in self.outputs if self.tokens and each.output != "logits"]
        method = METHODS.get(self.method, self.method)
        lines = [
            f"Exported {self.name} version {self.version} by {method}: {self.artifact}",
            *([f"Triton models: {', '.join(self.models)}"] if self.models else []),
            f"Compared with the source at {' '.join(map(str, self.shapes))}",
            *(f"  {each}" for each in self.outputs if each not in cache),
        ]
        if self.tokens:
            lines.append(f"  {min(cache, key=lambda each: each.cosine)} (the worst of {len(cache)})")
            lines.append(f"  greedy decoding: {self.tokens[0]} of {self.tokens[1]} tokens match")
        latency = ", ".join(f"{rank} {value:.2f} ms" for rank, value in self.latency_ms.items())
        lines += [
            f"File size: {self.size / 1e6:.2f} MB",
            f"Latency on the CPU at {self.shapes[0]}: {latency}",
        ]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])
