"""Picks a variant for this machine."""

from dataclasses import dataclass

from upwell_export.compare.results import Comparison, Limits, Result

# Runs of one variant differ by about this much, so a smaller lead does not justify any loss of quality.
SAME_SPEED = 0.05


@dataclass(frozen=True)
class Recommendation:
    result: Result | None
    reason: str


def within(result: Result, reference: Result, limits: Limits) -> bool:
    """A figure that is missing or NaN meets no limit."""
    divergence, perplexity, base = (
        result.quality.divergence,
        result.quality.perplexity,
        reference.quality.perplexity,
    )
    if limits.kl is not None and not (divergence and divergence.kl <= limits.kl):
        return False
    if limits.perplexity_increase is None:
        return True
    return bool(perplexity and base and (perplexity / base - 1) * 100 <= limits.perplexity_increase)


def recommend(comparison: Comparison, limits: Limits) -> Recommendation:
    reference, limit = comparison.results[0], describe(limits)
    allowed = [result for result in comparison.results if within(result, reference, limits)]
    if comparison.workloads:
        allowed = [result for result in allowed if result.served]
    if not allowed:
        return Recommendation(
            None, f"No variant {'that was served ' * bool(comparison.workloads)}has {limit}."
        )

    def loss(result: Result) -> float:
        quality = result.quality
        return (
            quality.divergence.kl if limits.kl is not None and quality.divergence else quality.perplexity or 0
        )

    if not comparison.workloads:
        smallest = min(allowed, key=lambda result: (result.size, loss(result)))
        reason = f"Of those with {limit}, it is the smallest on disk. Speed was not measured."
        return Recommendation(smallest, reason)

    def speed(result: Result) -> float:
        return comparison.speed(result) or 0

    fastest = max(map(speed, allowed))
    best = min((result for result in allowed if speed(result) >= fastest * (1 - SAME_SPEED)), key=loss)
    place = (
        "the fastest"
        if speed(best) == fastest
        else f"the most accurate within {SAME_SPEED:.0%} of the fastest"
    )
    reason = f"Of those with {limit}, it is {place} on the workload {next(iter(comparison.workloads))}"
    if best is not reference and reference.served:
        reason += f", at {speed(best) / speed(reference):.2f} times the reference's speed"
    return Recommendation(best, f"{reason}.")


def describe(limits: Limits) -> str:
    parts = []
    if limits.kl is not None:
        parts.append(f"a KL divergence of at most {limits.kl:g}")
    if limits.perplexity_increase is not None:
        parts.append(f"a perplexity at most {limits.perplexity_increase:g}% above the reference's")
    return " and ".join(parts)
