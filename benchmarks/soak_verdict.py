"""What the soak measures of a server, and its rules, which docs/internals/testing.md states."""

import os
import statistics
from collections import Counter
from dataclasses import dataclass, field

import psutil

MIB = 2**20
MEMORY, SHARED, DESCRIPTORS, THREADS = "memory, MiB", "shared memory, MiB", "file descriptors", "threads"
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
    memory_by_process: dict[str, float]
    cpu_seconds: float

    @classmethod
    def of(cls, processes: set[psutil.Process]) -> "Sample":
        memory, regions = {}, set()
        for process in processes:
            # Pages of files are left out: the kernel takes and returns them as it likes.
            usage, maps = process.memory_info(), process.memory_maps()
            memory[_name(process)] = (usage.rss - usage.shared + sum(each.swap for each in maps)) / MIB
            regions |= {each.path for each in maps if each.path.startswith("/dev/shm/")}
        totals = {
            MEMORY: sum(memory.values()),
            SHARED: sum(os.path.getsize(path) for path in regions if os.path.exists(path)) / MIB,
            DESCRIPTORS: sum(process.num_fds() for process in processes),
            THREADS: sum(process.num_threads() for process in processes),
        }
        return cls(totals, memory, sum(sum(process.cpu_times()[:4]) for process in processes))


def _name(process: psutil.Process) -> str:
    words = process.cmdline()
    models = [word.split("/")[-3] for word in words if word.endswith("/model.py")]
    roles = [role for role in ("engine_process", "gateway", "janitor") if role in " ".join(words[1:4])]
    return f"{[*models, *roles, process.name()][0]} ({process.pid})"


def growth(series: list[float]) -> float:
    """From the middle third's median to the last third's. The first third is for warming up."""
    third = len(series) // 3
    return statistics.median(series[-third:]) - statistics.median(series[-2 * third : -third])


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
        if len({frozenset(sample.memory_by_process) for sample in self.samples}) > 1:
            found.append("a process of the server ended, or a new one stayed")
        for name, limit in allowed.items():
            if (grown := growth([sample.totals[name] for sample in self.samples])) > limit:
                found.append(f"{name} grew by {grown:.1f}, over the limit of {limit:g}")
        return found

    def lines(self) -> list[str]:
        counts = {"requests": self.sent.total(), **self.sent, **self.engine, "faults": self.faults.total()}
        lines = [f"{name:34}{count:>12,.0f}" for name, count in counts.items()]
        lines.append(f"\n{'':34}{'first':>12}{'last':>12}{'growth':>12}")
        for part in ("totals", "memory_by_process"):
            tables = [getattr(sample, part) for sample in self.samples]
            for name in tables[-1]:
                series = [table.get(name, 0) for table in tables]
                if part == "totals" or growth(series) >= 0.5:
                    label = name if part == "totals" else f"  MiB in {name}"
                    lines.append(f"{label:34}{series[0]:12.1f}{series[-1]:12.1f}{growth(series):+12.1f}")
        return lines
