"""What the soak measures of a server, and its rules, which docs/internals/testing.md states."""

import itertools
import os
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil

MIB = 2**20
MEMORY, SHARED, DESCRIPTORS, THREADS = "memory, MiB", "shared memory, MiB", "file descriptors", "threads"
ALL = "all processes"
ALLOWED_GROWTH = {MEMORY: 8.0, SHARED: 2.0, DESCRIPTORS: 4.0, THREADS: 8.0}
MUST_HAPPEN = {
    "preemptions": ("llm_preemptions_total", {}),
    "prefix cache hits, tokens": ("llm_prefix_cache_hit_tokens_total", {}),
    "drafts accepted, tokens": ("llm_draft_tokens_accepted_total", {}),
    "cancelled in the engine": ("llm_requests_total", {"outcome": "cancelled"}),
    "generated, tokens": ("llm_tokens_generated_total", {}),
}


@dataclass
class Sample:
    """Of all the server's processes, while it is idle."""

    totals: dict[str, float]
    by_process: dict[str, dict[str, float]]
    cpu_seconds: float

    @classmethod
    def of(cls, processes: set[psutil.Process]) -> "Sample":
        by_process, all_regions = {}, set()
        for process in processes:
            usage, maps = process.memory_info(), process.memory_maps()
            regions = {each.path for each in maps if each.path.startswith("/dev/shm/")}
            all_regions |= regions
            by_process[_name(process)] = {
                # Pages of files are left out: the kernel takes and returns them as it likes.
                MEMORY: (usage.rss - usage.shared + sum(each.swap for each in maps)) / MIB,
                SHARED: _size(regions),
                DESCRIPTORS: process.num_fds(),
                THREADS: process.num_threads(),
            }
        totals = {name: sum(each[name] for each in by_process.values()) for name in ALLOWED_GROWTH}
        cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in processes)
        return cls(totals | {SHARED: _size(all_regions)}, by_process, cpu_seconds)


def _size(paths: set[str]) -> float:
    return sum(os.path.getsize(path) for path in paths if os.path.exists(path)) / MIB


def _name(process: psutil.Process) -> str:
    words = process.cmdline()
    models = [word.split("/")[-3] for word in words if word.endswith("/model.py")]
    roles = [role for role in ("engine_process", "gateway", "janitor") if role in " ".join(words[1:4])]
    return f"{[*models, *roles, process.name()][0]} ({process.pid})"


def growth(series: list[float]) -> float:
    """Over the second half, by the Theil-Sen slope, which one spike does not move."""
    half = list(enumerate(series[(len(series) - 1) // 2 :]))
    slopes = [(later - earlier) / (j - i) for (i, earlier), (j, later) in itertools.combinations(half, 2)]
    return statistics.median(slopes) * (len(half) - 1)


@dataclass
class Report:
    sent: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    """By description."""
    samples: list[Sample] = field(default_factory=list)
    engine: dict[str, float] = field(default_factory=dict)
    """How far each of MUST_HAPPEN rose."""

    def failures(self, allowed: dict[str, float]) -> list[str]:
        found = [f"{count} times: {fault}" for fault, count in self.faults.most_common()]
        found += [f"the mix brought no {name}" for name, count in self.engine.items() if count <= 0]
        if len({frozenset(sample.by_process) for sample in self.samples}) > 1:
            found.append("a process of the server ended, or a new one stayed")
        for name, where, series in self._series():
            if (grown := growth(series)) > allowed[name]:
                found.append(f"{name} grew by {grown:.1f} in {where}, over the limit of {allowed[name]:g}")
        return found

    def lines(self) -> list[str]:
        counts = {"requests": self.sent.total(), **self.sent, **self.engine, "faults": self.faults.total()}
        lines = [f"{name:34}{count:>12,.0f}" for name, count in counts.items()]
        lines.append(f"\n{'':34}{'first':>12}{'last':>12}{'growth':>12}")
        for name, where, series in self._series():
            if where == ALL or growth(series) >= 0.2:
                label = name if where == ALL else f"  in {where}"
                lines.append(f"{label:34}{series[0]:12.1f}{series[-1]:12.1f}{growth(series):+12.1f}")
        return lines

    def _series(self) -> Iterator[tuple[str, str, list[float]]]:
        for name in ALLOWED_GROWTH:
            yield name, ALL, [sample.totals[name] for sample in self.samples]
            for process in self.samples[-1].by_process:
                yield name, process, [each.by_process.get(process, {}).get(name, 0) for each in self.samples]
