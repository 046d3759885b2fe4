"""The options of a distillation, and what follows from them alone: its loss, batches and learning rates."""

import math
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_export.errors import ExportError

WARM_UP = 0.1
UNLABELLED = -1

Spell = Callable[[str], str]
"""Turns an option's name into the one that the user typed."""


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Recipe:
    steps: int = 200
    batch_size: int = 16
    learning_rate: float = 1e-4
    temperature: float = 2.0
    hard_weight: float = 0.1
    seed: int = 0
    spell: InitVar[Spell] = as_flag

    def __post_init__(self, spell: Spell) -> None:
        for name in ("steps", "batch_size", "seed"):
            if not isinstance(value := getattr(self, name), int):
                raise ExportError(f"{spell(name)} must be an int, not {value!r}.")
        rules = {
            "steps": (self.steps >= 1, "at least 1"),
            "batch_size": (self.batch_size >= 1, "at least 1"),
            "learning_rate": (0 < self.learning_rate < math.inf, "above 0"),
            "temperature": (0 < self.temperature < math.inf, "above 0"),
            "hard_weight": (0 <= self.hard_weight <= 1, "from 0 to 1"),
            "seed": (0 <= self.seed < 2**32, f"from 0 to {2**32 - 1}"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ExportError(f"{spell(name)} must be {rule}, not {getattr(self, name)}.")

    def losses(self, logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> Tensor:
        """Hinton et al., 2015, for each row. Where a row is UNLABELLED, the teacher's answer is its label."""
        logits, teacher_logits, heat = logits.float(), teacher_logits.float(), self.temperature
        if (unlabelled := labels == UNLABELLED).any():
            labels = torch.where(unlabelled, teacher_logits.argmax(1), labels)
        plain = logits.log_softmax(1)
        ours = plain if heat == 1 else (logits / heat).log_softmax(1)
        theirs = (teacher_logits if heat == 1 else teacher_logits / heat).log_softmax(1)
        # Softening shrinks the gradients by the temperature's square, which is given back here.
        soft = (theirs.exp() * (theirs - ours)).sum(1) * heat**2
        return (1 - self.hard_weight) * soft + self.hard_weight * F.nll_loss(plain, labels, reduction="none")

    def rows(self, step: int, count: int) -> list[int]:
        """Which of `count` examples a step reads. It depends on no earlier step, so resuming is exact."""
        places = range(step * self.batch_size, (step + 1) * self.batch_size)
        return [_shuffled(count, self.seed + place // count)[place % count] for place in places]

    def rate(self, step: int, steps: int) -> float:
        """Rises, then falls in a straight line over `steps`."""
        rising = math.ceil(WARM_UP * steps)
        return self.learning_rate * min((step + 1) / rising, (steps - step) / (steps - rising + 1))


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> list[int]:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).tolist()
