"""Results as Markdown, with each speed set against the card, transformers and our bars."""

import operator
from collections.abc import Callable, Iterable

from benchmarks.gpu.results import Row

Lookup = Callable[[str, str], Row]
BATCH_1, STREAMS, PREFILL, NEIGHBOUR = "batch 1", "streams", "prefill", "long neighbour"
COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
BARS: list[tuple[str, str, float, Callable[[Lookup], float]]] = [
    ("Share of bandwidth at batch 1", "at least", 0.8, lambda row: _share(row, row("plain", BATCH_1))),
    ("Output tokens/s on the streams", "at least", 13000, lambda row: row("plain", STREAMS)["tokens/s"]),
    ("Prefill, ms", "at most", 215, lambda row: row("plain", PREFILL)["ms"]),
    ("Added to a step by the neighbour, ms", "under", 2.5, lambda row: row("plain", NEIGHBOUR)["added ms"]),
    ("int4 over 16 bits at batch 1", "at least", 2, lambda row: _ratio(row, "int4", "plain", BATCH_1)),
    ("fp8 over 16 bits on the streams", "at least", 1.4, lambda row: _ratio(row, "fp8", "plain", STREAMS)),
]


def report(rows: list[Row]) -> str:
    sound = {(row["stage"], row["name"]): row for row in rows if not row.get("error")}

    def lookup(stage: str, name: str) -> Row:
        return sound[stage, name]

    speeds = [row for row in sound.values() if "tokens/s" in row]
    ends = [row for row in rows if row["name"] == "stage"]
    failures = [[row["stage"], row["name"], row["error"]] for row in rows if row.get("error")]
    failed = {stage for stage, *_ in failures}
    sections = [
        _table("Card", ["", ""], _details(rows, "card")),
        _table("Right", ["Check", "Found"], _details(rows, "model")),
        _table(
            "Fast",
            ["Stage", "Workload", "Tokens/s", "ms", "Share of the card", "Times transformers"],
            (_speed(lookup, row) for row in speeds),
        ),
        _table("Tune", ["", "Found"], _details(rows, "tiles") + _details(rows, "profile")),
        _table("Bars, for an H100 or H200", ["", "Bar", "Found", ""], (_bar(lookup, *bar) for bar in BARS)),
        _table(
            "Stages",
            ["Stage", "Seconds", ""],
            (
                [row["stage"], row["seconds"], "FAILED" if row["stage"] in failed else "passed"]
                for row in ends
            ),
        ),
        _table("Failures", ["Stage", "In", "Cause"], failures),
    ]
    return "\n".join(filter(None, sections))


def _share(row: Lookup, speed: Row) -> float:
    limit = "GB/s" if "GB/s" in speed else "TFLOP/s"
    return speed[limit] / row("card", "limits")[limit]


def _ratio(row: Lookup, stage: str, other: str, name: str) -> float:
    return row(stage, name)["tokens/s"] / row(other, name)["tokens/s"]


def _speed(row: Lookup, speed: Row) -> list[object]:
    share = f"{_share(row, speed):.0%} of {'bandwidth' if 'GB/s' in speed else 'matmul rate'}"
    try:
        # Its continuous batching has neither penalties nor grammars, so those meet its plain streams.
        ratio = speed["tokens/s"] / row("transformers", speed["name"].partition(",")[0])["tokens/s"]
    except KeyError:
        ratio = ""
    return [speed["stage"], speed["name"], speed["tokens/s"], speed.get("ms", ""), share, ratio]


def _bar(row: Lookup, name: str, how: str, bar: float, figure: Callable[[Lookup], float]) -> list[object]:
    try:
        found = figure(row)
    except KeyError:
        return [name, f"{how} {bar:,}", "", "not measured"]
    return [name, f"{how} {bar:,}", found, "met" if COMPARISONS[how](found, bar) else "missed"]


def _details(rows: list[Row], stage: str) -> list[list[object]]:
    def spelled(row: Row) -> str:
        shown = (key for key in row if key not in ("stage", "name", "seconds"))
        return "; ".join(f"{key}: {_cell(row[key])}" for key in shown)

    return [[row["name"], spelled(row)] for row in rows if row["stage"] == stage and row["name"] != "stage"]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def _table(title: str, header: list[str], rows: Iterable[list[object]]) -> str:
    if not (body := list(rows)):
        return ""
    cells = (
        [_cell(each).replace("|", r"\|") for each in row] for row in [header, ["---"] * len(header), *body]
    )
    lines = (f"| {' | '.join(row)} |\n" for row in cells)
    return f"## {title}\n\n{''.join(lines)}"
