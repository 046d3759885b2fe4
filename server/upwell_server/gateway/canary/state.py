"""What is stored of canaries, and how a step is judged. It needs no extra."""

from dataclasses import astuple, dataclass, field
from itertools import pairwise
from typing import Literal

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import Options, integer, number, option, several

VERSION = 1
SLOW_SHARE = 0.01
"""The 99th percentile is within a limit exactly if no more than this share is beyond it."""

Status = Literal["running", "promoted", "rolled_back"]
Promotions = dict[str, dict[str, str]]
"""By `Route.key`: for a name in the route's split, the variant that has taken its place."""


_seconds = number(0, 30 * 86400, above=True)


@dataclass(frozen=True, kw_only=True)
class Plan(Options):
    """Its fields are also flags of `upwell canary`, and of the body that this sends."""

    steps: tuple[float, ...] = option(
        (5, 25, 50, 100), several(number(0, 100, above=True), 100), "Rising percentages."
    )
    step_seconds: float = option(60, _seconds, "The least time that a step takes.")
    step_timeout: float = option(1800, _seconds, "Seconds for a step to get enough requests, or roll back.")
    min_requests: int = option(100, integer(1), "The fewest requests to judge a step on.")
    max_error_rate: float = option(0.01, number(0, 1), "The share that may fail, from 0 to 1.")
    max_p99: float = option(60, _seconds, "Seconds for a whole answer.")
    max_p99_first_token: float = option(10, _seconds, "Seconds for a stream's first token.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.steps or any(earlier >= later for earlier, later in pairwise(self.steps)):
            raise InvalidArgument("steps must rise", "steps")


@dataclass(frozen=True)
class Tally:
    requests: int = 0
    errors: int = 0
    slow: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.requests + other.requests, self.errors + other.errors, self.slow + other.slow)


@dataclass
class Canary:
    id: str
    variant: str
    replaces: str
    plan: Plan
    step_began: float
    promotions_before: Promotions
    promotions_after: Promotions
    tallies: list[Tally] = field(default_factory=lambda: [Tally()])
    """One for each step that has begun."""
    status: Status = "running"
    reason: str | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.tallies) <= len(self.plan.steps):
            raise ValueError("the canary is at a step that its plan lacks")
        if any(count < 0 for tally in self.tallies for count in astuple(tally)):
            raise ValueError("a count is negative")

    @property
    def share(self) -> float:
        return self.plan.steps[len(self.tallies) - 1] / 100

    def fault(self, now: float) -> str | None:
        """Why the current step has failed, if it has."""
        plan, (requests, errors, slow) = self.plan, astuple(self.tallies[-1])
        if requests < plan.min_requests:
            if now - self.step_began <= plan.step_timeout:
                return None
            return f"only {requests} of the {plan.min_requests} requests came within {plan.step_timeout:g} s"
        if errors > plan.max_error_rate * requests:
            return f"{errors} of {requests} requests failed, an error rate above {plan.max_error_rate:g}"
        if slow > SLOW_SHARE * (requests - errors):
            return (
                f"p99 latency is too high: {slow} of {requests - errors} answers took over "
                f"{plan.max_p99:g} s, or {plan.max_p99_first_token:g} s to their first token"
            )
        return None


@dataclass
class State:
    version: int = VERSION
    promotions: Promotions = field(default_factory=dict)
    canary: Canary | None = None
    """The latest."""

    @property
    def running(self) -> Canary | None:
        return self.canary if self.canary and self.canary.status == "running" else None

    def judge(self, seen: Tally, now: float) -> None:
        """Adds to the running canary's step, and ends the step if there is cause to."""
        if not (canary := self.running):
            return
        plan = canary.plan
        canary.tallies[-1] += seen
        if fault := canary.fault(now):
            self.roll_back(fault)
        elif canary.tallies[-1].requests < plan.min_requests or now - canary.step_began < plan.step_seconds:
            return
        elif len(canary.tallies) < len(plan.steps):
            canary.tallies.append(Tally())
            canary.step_began = now
        else:
            canary.status, self.promotions = "promoted", canary.promotions_after

    def roll_back(self, reason: str) -> None:
        """Also undoes the latest canary's promotion."""
        if (canary := self.canary) and canary.status != "rolled_back":
            canary.status, canary.reason, self.promotions = "rolled_back", reason, canary.promotions_before
