"""What is sent."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

# Greedy text loops once EOS is ignored, which would flatter speculation.
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "ignore_eos": True}

# Ordinary tokens in common vocabularies, which keep their special ones at either end.
FIRST_TOKEN = 110
TOKEN_LIMIT = 30000


class BenchError(Exception):
    """The measurement cannot be made, or would not be true."""


class Ask(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Job(NamedTuple):
    """One run of a workload. `primer`, if there is one, is answered before the others are sent."""

    clients: int
    asks: list[Ask]
    primer: Ask | None


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: int
    own_tokens: int
    new_tokens: int
    shared_tokens: int = 0

    def job(self, seed: int, vocab_size: int = TOKEN_LIMIT, shared_first: bool = False) -> Job:
        """Random token ids: their count is exact for any tokenizer, and a new seed finds caches cold."""
        draw = random.Random(f"{self.name} {seed}")
        tokens = range(min(FIRST_TOKEN, vocab_size // 2), min(vocab_size, TOKEN_LIMIT))
        shared = draw.choices(tokens, k=self.shared_tokens)
        prompts = [shared + draw.choices(tokens, k=self.own_tokens) for _ in range(self.requests)]
        primer = Ask(shared, 1) if shared and shared_first else None
        return Job(self.clients, [Ask(prompt, self.new_tokens) for prompt in prompts], primer)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", clients=1, requests=4, own_tokens=128, new_tokens=64),
        Workload("eight", clients=8, requests=16, own_tokens=128, new_tokens=64),
        Workload("busy", clients=32, requests=32, own_tokens=128, new_tokens=64),
        Workload("long", clients=4, requests=4, own_tokens=1024, new_tokens=128),
        Workload("shared", clients=16, requests=16, own_tokens=32, new_tokens=64, shared_tokens=1024),
    )
}
WARM_UP = Workload("warm-up", clients=2, requests=2, own_tokens=32, new_tokens=4)


def select(names: list[str] | None) -> list[Workload]:
    """The named workloads, or all. One name may list several, with commas."""
    wanted = [name.strip() for group in names or WORKLOADS for name in group.split(",")]
    for name in wanted:
        if name not in WORKLOADS:
            raise BenchError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
    return [WORKLOADS[name] for name in dict.fromkeys(wanted)]
