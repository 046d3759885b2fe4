"""What peers.py keeps and shows: its file of runs, the table of medians and the chart."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from upwell_server.bench.workloads import WORKLOADS, BenchError

FORMAT_VERSION = 1
OURS = ("upwell", "offline")
SAME_REQUESTS = ("single", "eight", "busy")
Run = dict[str, Any]


class Standing(NamedTuple):
    """Medians over the runs of one setting on one workload."""

    tokens_per_second: float
    request_seconds: float
    setting: str
    runs: list[Run]


Standings = dict[str, dict[str, Standing]]


def read_runs(path: Path) -> list[Run]:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != FORMAT_VERSION:
            raise BenchError(
                f"{path} has format version {content['version']}; this program reads version {FORMAT_VERSION}"
            )
        return list(content["runs"])
    except (ValueError, KeyError, TypeError):
        raise BenchError(f"{path} is not a results file of this program") from None


def write_runs(path: Path, runs: list[Run]) -> None:
    unfinished = path.with_name(f"{path.name}.new")
    unfinished.write_text(json.dumps({"version": FORMAT_VERSION, "runs": runs}, indent=1))
    unfinished.replace(path)


def best_settings(runs: Iterable[Run]) -> Standings:
    """By contender's name, then by workload: the setting whose median is highest."""
    groups = defaultdict(list)
    for run in runs:
        groups[run["contender"]["name"], run["contender"]["setting"], run["workload"]].append(run)
    standings: Standings = defaultdict(dict)
    for (name, setting, workload), group in groups.items():
        speed = statistics.median(run["tokens_per_second"] for run in group)
        latency = statistics.median(run["request_ms"]["p50"] for run in group) / 1000
        if workload not in standings[name] or speed > standings[name][workload].tokens_per_second:
            standings[name][workload] = Standing(speed, latency, setting, group)
    return standings


def table(standings: Standings) -> str:
    """Markdown: the medians, the first Upwell contender's ratio to each of the others, and the details."""
    workloads = [name for name in WORKLOADS if any(name in row for row in standings.values())]
    speeds = {name: {w: s.tokens_per_second for w, s in row.items()} for name, row in standings.items()}
    kinds = {name: next(iter(row.values())).runs[0]["contender"]["kind"] for name, row in standings.items()}
    rows = [[name, *(f"{row[w]:.1f}" if w in row else "" for w in workloads)] for name, row in speeds.items()]
    parts = [_markdown(["Output tokens/s", *workloads], rows)]

    ours = next((name for kind in OURS for name in kinds if kinds[name] == kind), None)
    if ours and len(speeds) > 1:
        others = {name: row for name, row in speeds.items() if name != ours}
        if peers := [row for name, row in speeds.items() if kinds[name] not in OURS]:
            others["the best peer"] = {w: max(row.get(w, 0) for row in peers) for w in workloads}
        rows = [
            [
                name,
                *(
                    f"{speeds[ours][w] / row[w]:.2f}x" if w in speeds[ours] and row.get(w) else ""
                    for w in workloads
                ),
            ]
            for name, row in others.items()
        ]
        parts.append(_markdown([f"{ours} over", *workloads], rows))

    rows = []
    for name, row in standings.items():
        for workload in filter(row.__contains__, workloads):
            each = sorted(f["tokens_per_second"] for f in row[workload].runs)
            rows.append([name, workload, row[workload].setting, ", ".join(f"{speed:.1f}" for speed in each)])
    parts.append(_markdown(["Contender", "Workload", "Best setting", "Its runs"], rows))
    return "\n\n".join(parts)


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def draw_chart(standings: Standings, path: Path) -> None:
    """A line for each contender through the workloads that differ only in their number of clients."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for name, row in standings.items():
        joined = [row[workload] for workload in SAME_REQUESTS if workload in row]
        (line,) = axes.plot(
            [s.request_seconds for s in joined], [s.tokens_per_second for s in joined], label=name
        )
        for workload, standing in row.items():
            point = (standing.request_seconds, standing.tokens_per_second)
            axes.plot(*point, "o" if workload in SAME_REQUESTS else "s", color=line.get_color())
            axes.annotate(
                workload, point, xytext=(5, 4), textcoords="offset points", size=8, color=line.get_color()
            )
    axes.set(xscale="log", xlabel="Median seconds for a whole request", ylabel="Output tokens per second")
    axes.set_title("Throughput against latency: higher and further left is better")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.margins(x=0.1)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=130)
