"""Picks a variant for this machine."""

import math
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
    divergence = result.quality.divergence
    if limits.kl is not None and not (divergence and divergence.kl <= limits.kl):
        return False
    return limits.perplexity_increase is None or _increase(result, reference) <= limits.perplexity_increase


def _increase(result: Result, reference: Result) -> float:
    """Of perplexity, in percent."""
    return ((result.quality.perplexity or math.nan) / (reference.quality.perplexity or math.nan) - 1) * 100


def recommend(comparison: Comparison, limits: Limits) -> Recommendation:
    reference, limit = comparison.results[0], describe(limits)
    measured = [result for result in comparison.results if result.served or not comparison.workloads]
    allowed = [result for result in measured if within(result, reference, limits)]
    if not allowed:
        return Recommendation(
            None, f"No variant {'that was served ' * bool(comparison.workloads)}has {limit}."
        )

    def loss(result: Result) -> float:
        quality = result.quality
        return (
            quality.divergence.kl if limits.kl is not None and quality.divergence else quality.perplexity or 0
        )

    def speed(result: Result) -> float:
        return comparison.speed(result) or 0

    if comparison.workloads:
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
        gains = [
            (result, f"{speed(result) / speed(best):.2f} times as fast")
            for result in measured
            if speed(result) * (1 - SAME_SPEED) > fastest
        ]
    else:
        best = min(allowed, key=lambda result: (result.size_bytes, loss(result)))
        reason = (
            f"Of those with {limit}, it is the smallest on disk. Speed and memory were not measured, "
            "so --quantization and other engine flags count for nothing"
        )
        gains = [
            (result, f"{1 - result.size_bytes / best.size_bytes:.0%} smaller")
            for result in measured
            if result.size_bytes < 0.99 * best.size_bytes
        ]
    sentences = [f"{reason}."]
    # Nobody knows a good limit in advance, so say what the next wider one would buy.
    if priced := [(result, gain) for result, gain in gains if _admitting(result, reference, limits)]:
        result, gain = min(priced, key=lambda each: loss(each[0]))
        number, flags = comparison.results.index(result) + 1, _admitting(result, reference, limits)
        sentences.append(f"Variant {number} is {gain}, and {flags} would allow it.")
    return Recommendation(best, " ".join(sentences))


def _admitting(result: Result, reference: Result, limits: Limits) -> str | None:
    """The flags under which `result` is within the limits. None if no finite ones are."""
    divergence = result.quality.divergence
    figures = {
        "--max-kl": (limits.kl, divergence.kl if divergence else math.nan, 2),
        "--max-perplexity-increase": (limits.perplexity_increase, _increase(result, reference), 0),
    }
    flags = []
    for flag, (limit, figure, decimals) in figures.items():
        if limit is not None:
            if not math.isfinite(figure):
                return None
            needed = (math.floor(figure * 10**decimals) + 1) / 10**decimals
            flags.append(f"{flag} {limit:g}" if figure <= limit else f"{flag} {needed:.{decimals}f}")
    return " ".join(flags)


def describe(limits: Limits) -> str:
    parts = []
    if limits.kl is not None:
        parts.append(f"a KL divergence of at most {limits.kl:g}")
    if limits.perplexity_increase is not None:
        parts.append(f"a perplexity at most {limits.perplexity_increase:g}% above the reference's")
    return " and ".join(parts)
