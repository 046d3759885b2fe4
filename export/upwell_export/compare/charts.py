"""The report's charts. They show a variant by its number and colour, so no user's text is drawn."""

import base64
import io
import math

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from upwell_export.compare.recommendation import within
from upwell_export.compare.results import Comparison, Limits, Weights
from upwell_export.compression.account import NOT_COMPARABLE

GREY = "#66707a"


def colour(number: int) -> str:
    return colors.to_hex(colormaps["tab10"]((number - 1) % 10))


def quality_against_cost(comparison: Comparison, limits: Limits) -> str:
    """Against speed, or against size where speed was not measured."""
    figure, (left, right) = _figure(2)
    reference = comparison.results[0]
    base = reference.quality.perplexity or math.nan
    for number, result in enumerate(comparison.results, 1):
        x = comparison.speed(result) if comparison.workloads else result.size_bytes / 1e6
        divergence, allowed = result.quality.divergence, within(result, reference, limits)
        for axes, y in ((left, divergence.kl if divergence else None), (right, result.quality.perplexity)):
            if x is not None and y is not None and math.isfinite(y):
                face, ink = (colour(number), "white") if allowed else ("white", colour(number))
                size = 400 if result is reference else 200  # A close variant would hide it.
                axes.scatter(x, y, s=size, facecolor=face, edgecolor=colour(number), zorder=number + 2)
                axes.text(x, y, str(number), ha="center", va="center_baseline", color=ink, zorder=number + 2)
    increase = limits.perplexity_increase
    ceilings = (limits.kl, None if increase is None else base * (1 + increase / 100))
    workload = next(iter(comparison.workloads), None)
    for axes, label, limit in zip(
        (left, right), ("KL divergence (nats)", "Perplexity"), ceilings, strict=True
    ):
        if limit is not None and math.isfinite(limit):
            axes.axhline(limit, color=GREY, linestyle="--", linewidth=1)
        axes.set(ylabel=label, xlabel=f"Tokens/s, {workload}" if workload else "Size on disk (MB)")
        axes.margins(0.12)
    # One ruined variant would otherwise press all the others into a line.
    if left.dataLim.y1 > 1:
        left.set_yscale("symlog", linthresh=0.1)
    if right.dataLim.y1 > 3 * right.dataLim.y0 > 0:
        right.set_yscale("log")
    return _data_url(figure)


def histogram(number: int, weights: Weights, reference: Weights) -> str:
    figure, (axes,) = _figure(1, (3.4, 2.3))
    edges = np.linspace(-weights.bound, weights.bound, len(weights.histogram) + 1)
    axes.stairs(weights.histogram, edges, fill=True, color=colour(number), alpha=0.75)
    axes.stairs(reference.histogram, edges, color="black", linewidth=0.6)
    axes.set(ylim=(1e-5, 1), yscale="log", xlabel="Weight", ylabel="Share of weights")
    axes.minorticks_off()
    return _data_url(figure)


def error_per_layer(comparison: Comparison) -> str:
    figure, (left, right) = _figure(2)
    for number, result in enumerate(comparison.results[1:], 2):
        if result.weights is None:
            continue
        for axes, errors in ((left, result.weights.attention_error), (right, result.weights.mlp_error)):
            if errors:
                axes.plot(errors, color=colour(number), marker=".", clip_on=False, label=str(number))
    for axes, title in ((left, "Attention"), (right, "MLP")):
        axes.set(title=title, xlabel="Layer", ylabel="Relative error")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axes.lines:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=1)
        else:
            axes.text(0.5, 0.5, NOT_COMPARABLE, ha="center", transform=axes.transAxes)
            axes.set(xticks=[], yticks=[])
    return _data_url(figure)


def _figure(panels: int, inches: tuple[float, float] = (10.5, 3.7)) -> tuple[Figure, list[Axes]]:
    figure = Figure(inches, layout="constrained")
    every = list(figure.subplots(1, panels, squeeze=False)[0])
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e9ec")
        axes.set_axisbelow(True)
    return figure, every


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
