"""What a comparison found."""

import dataclasses
import json
from dataclasses import dataclass, field

from upwell_export.compression.evaluation import Quality

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Weights:
    """Of the linear layers between the embeddings and the head."""

    histogram: list[float]
    """The share of weights in each of equal bins from -`bound` to `bound`."""
    bound: float
    zeros: float
    attention_error: list[float] | None
    mlp_error: list[float] | None
    """For each layer, |W - reference| / |reference| in the Frobenius norm. None if the shapes differ."""
    rescaled: bool
    """Its channels were scaled back to the reference's first."""


@dataclass(frozen=True)
class Served:
    memory_bytes: int
    tokens_per_second: dict[str, float]
    """By workload."""


@dataclass
class Result:
    name: str
    size_bytes: int
    quality: Quality
    weights: Weights | None
    """None if any variant is of a family whose layers are not examined."""
    served: Served | None = None
    serving_failure: str | None = None


@dataclass(frozen=True)
class Limits:
    kl: float | None = None
    perplexity_increase: float | None = None
    """In percent."""


@dataclass
class Comparison:
    results: list[Result]
    """The first is the reference."""
    text: str
    """What was scored: a file, or the name of our own prose."""
    scored_tokens: int
    machine: str
    on_gpu: bool
    workloads: dict[str, str] = field(default_factory=dict)
    """A description of each that was measured. The first decides the recommendation."""

    def speed(self, result: Result) -> float | None:
        return result.served.tokens_per_second[next(iter(self.workloads))] if result.served else None

    def to_json(self, limits: Limits, recommended: Result | None) -> str:
        """The fields of these classes are the format, so renaming one takes a new version."""
        content = {
            "version": FORMAT_VERSION,
            "recommended": recommended and recommended.name,
            "limits": dataclasses.asdict(limits),
        }
        # JSON has no NaN or infinity.
        finite = json.loads(json.dumps(content | dataclasses.asdict(self)), parse_constant=lambda _: None)
        return json.dumps(finite, indent=2)
