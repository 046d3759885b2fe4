"""The words and figures that the terminal and the report share."""

from upwell_export.compare.recommendation import Recommendation
from upwell_export.compare.results import Comparison, Result
from upwell_export.compression.account import NOT_COMPARABLE, spell_bytes

QUALITY_HEADINGS = ["Perplexity", "KL", "Top-1", "Logit MSE", "Cosine"]


def headings(comparison: Comparison) -> list[str]:
    served = ["Memory", *(f"Tokens/s {name}" for name in comparison.workloads)]
    return ["Size", *QUALITY_HEADINGS, *(served if comparison.workloads else [])]


def cells(comparison: Comparison, result: Result) -> list[str]:
    perplexity, divergence = result.quality.perplexity, result.quality.divergence
    row = [spell_bytes(result.size_bytes), NOT_COMPARABLE if perplexity is None else _figure(perplexity, 2)]
    if divergence:
        row += [_figure(divergence.kl, 4), f"{divergence.top1:.1%}"]
        row += [_figure(divergence.logit_mse, 4), _figure(divergence.logit_cosine, 4)]
    else:
        row += [NOT_COMPARABLE] * (len(QUALITY_HEADINGS) - 1)
    if served := result.served:
        return [
            *row,
            spell_bytes(served.memory_bytes),
            *(f"{each:.1f}" for each in served.tokens_per_second.values()),
        ]
    return row + ["failed"] * (len(headings(comparison)) - len(row))


def _figure(value: float, decimals: int) -> str:
    return f"{value:z.{decimals}f}" if abs(value) < 1e6 else f"{value:.1e}"


def notes(comparison: Comparison) -> list[str]:
    scored = f"{comparison.scored_tokens:,} tokens of {comparison.text}"
    lines = [f"Variant 1 is the reference. Quality is measured on {scored}."]
    if comparison.workloads:
        loads = "; ".join(f"{name} is {what}" for name, what in comparison.workloads.items())
        lines.append(f"Served on {comparison.machine}. The workload {loads}.")
        lines.append(f"Memory is the whole server's{', on the host alone' * comparison.on_gpu}, once warm.")
    for number, result in enumerate(comparison.results, 1):
        if result.quality.not_comparable:
            lines.append(f"Variant {number} is {NOT_COMPARABLE} because {result.quality.not_comparable}.")
        if result.served and result.quality.perplexity is None:
            lines.append(f"Variant {number}'s speed is in its own tokens, which may hold more or less text.")
        if result.serving_failure:
            lines.append(f"Variant {number} could not be served: {result.serving_failure}")
    return lines


def plain_text(comparison: Comparison, recommendation: Recommendation) -> str:
    """Names come last, so that a long one moves no figure."""
    rows = [["", *headings(comparison)]]
    rows += [[str(number), *cells(comparison, result)] for number, result in enumerate(comparison.results, 1)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    names = ["Variant", *(result.name for result in comparison.results)]
    lines = ["  ".join([*map(str.rjust, row, widths), name]) for row, name in zip(rows, names, strict=True)]
    verdict = [f"Recommended: {recommendation.result.name}"] if recommendation.result else []
    return "\n".join([*lines, "", *notes(comparison), "", *verdict, recommendation.reason])
