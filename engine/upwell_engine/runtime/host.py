"""What this process may use of the machine, inside a container too."""

import math
import os
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")


def cpu_quota(root: Path = CGROUP_ROOT) -> int:
    """Cores that affinity and cgroups allow. A fraction rounds down: a throttled thread stalls the rest."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shares = [_numbers(group / "cpu.max") for group in _groups(root)]
    shares.append(_numbers(root / "cpu/cpu.cfs_quota_us") + _numbers(root / "cpu/cpu.cfs_period_us"))
    return max(1, min([allowed, *(share[0] // share[1] for share in shares if len(share) == 2)]))


def memory_limit(root: Path = CGROUP_ROOT) -> int:
    files = [group / "memory.max" for group in _groups(root)] + [root / "memory/memory.limit_in_bytes"]
    physical = math.prod(map(os.sysconf, ("SC_PHYS_PAGES", "SC_PAGE_SIZE")))
    return min([physical, *(limit for file in files for limit in _numbers(file))])


def _groups(root: Path) -> list[Path]:
    """Our version 2 group and those above it, any of which may hold the tightest limit."""
    lines = _read(Path("/proc/self/cgroup")).splitlines()
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    return [root / group for group in (own, *own.parents)]


def _numbers(path: Path) -> list[int]:
    """Leaves out `max` and -1, which mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
