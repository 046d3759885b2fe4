"""Checks, times and tunes the engine on one GPU, with random weights in the shape of Llama-3.1-8B.

It runs from a bare checkout and downloads nothing. docs/reference/gpu.md describes the stages and files.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.gpu.report import report  # noqa: E402
from benchmarks.gpu.results import FILES, LOG, REPORT, TILES, Results  # noqa: E402


class Stage(NamedTuple):
    name: str
    group: str
    share: float
    """Of the budget. These are the seconds that it should need on an H100."""


CARD = Stage("card", "", 20)
STAGES = [
    Stage("model", "right", 85),
    Stage("tests", "right", 80),
    Stage("plain", "fast", 70),
    Stage("int4", "fast", 45),
    Stage("fp8", "fast", 45),
    Stage("transformers", "fast", 80),
    Stage("tiles", "tune", 75),
    Stage("profile", "tune", 40),
]
# Early stages fill the caches of files and kernels, so each may borrow all but this much of the later shares.
KEPT_FOR_LATER = 0.75
SECONDS_TO_STOP = 3


def allowance(budget: float, left: float, stages: list[Stage], index: int) -> tuple[float, float]:
    """A stage's fair seconds, and those after which it is stopped."""
    shares = [stage.share for stage in stages]
    fair = left * shares[index] / sum(shares[index:])
    kept = KEPT_FOR_LATER * budget * sum(shares[index + 1 :]) / sum(shares)
    return fair, max(fair, left - kept)


def command(stage: Stage, seconds: float, options: argparse.Namespace) -> list[str]:
    if stage.name != "tests":
        size = "tiny" if options.tiny else "full"
        return [
            sys.executable,
            "-m",
            "benchmarks.gpu.stage",
            stage.name,
            size,
            str(options.out),
            str(seconds),
        ]
    # A card's time goes to what needs a card, and most of that is waiting for the compiler.
    flags = [] if options.tiny else ["--ignore=tests/gpu/test_compiling.py"]
    if not options.tiny and importlib.util.find_spec("xdist"):
        flags += ["-n", "auto", "--maxprocesses=8"]
    return [sys.executable, "-m", "pytest", "tests/gpu", "-v", "--tb=short", *flags, *options.pytest]


def run(arguments: list[str], limit: float, log: Path) -> str | None:
    """What went wrong, if anything did. None of the process's own children outlives it."""
    paths = filter(None, [str(ROOT), str(ROOT / "engine"), os.environ.get("PYTHONPATH")])
    added = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with log.open("ab") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(arguments, cwd=ROOT, env=os.environ | added, process_group=0, **streams)
    try:
        status = process.wait(max(0, limit - SECONDS_TO_STOP))
        return f"it exited with status {status}" if status else None
    except subprocess.TimeoutExpired:
        # On an interrupt pytest prints its failures so far, and a stage prints where it is stuck.
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP - 1)
        return f"it was stopped at its limit of {limit:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # The next stage needs its memory, but a process that is stuck in the driver may never end.
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    names = dict.fromkeys([stage.group for stage in STAGES] + [stage.name for stage in STAGES])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", required=True, type=lambda text: Path(text).resolve(), help="for the results"
    )
    parser.add_argument("--budget", type=float, default=540, help="seconds for the whole run (default: 540)")
    parser.add_argument(
        "--stage", nargs="+", action="extend", type=str.lower, choices=names, help="only these"
    )
    parser.add_argument("--tiny", action="store_true", help="in a tiny shape, which needs no GPU")
    parser.add_argument("pytest", nargs="*", help="after --, more arguments for pytest")
    options = parser.parse_args(arguments)
    if not 0 < options.budget <= 86400:
        parser.error("--budget must be above 0 and at most 86400")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        # Only a new sweep replaces the tiles, which this run may be reading through UPWELL_GPU_TILES.
        for name in set(FILES) - {TILES}:
            (options.out / name).unlink(missing_ok=True)
        (options.out / LOG).touch()
    except OSError as error:
        parser.error(f"cannot write to --out: {error}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    deadline, log, wanted = time.monotonic() + options.budget, options.out / LOG, set(options.stage or ())
    stages = [CARD, *(stage for stage in STAGES if not wanted or wanted & {stage.name, stage.group})]
    for index, stage in enumerate(stages):
        began, results, logged = time.monotonic(), Results(options.out, stage.name), log.stat().st_size
        fair, limit = allowance(options.budget, deadline - began, stages, index)
        print(f"{stage.name}: for at most {limit:.0f} s", flush=True)
        error = run(command(stage, fair, options), limit, log)
        results.add("stage", seconds=time.monotonic() - began, error=error)
        (options.out / REPORT).write_text(text := report(results.read()))
        failed = [row for row in results.read() if row.get("error")]
        if any(row["stage"] == stage.name for row in failed):
            print(log.read_bytes()[logged:][-3000:].decode(errors="replace"), flush=True)
        if failed and stage is CARD:
            break
    print(f"\n{text}\nThe files are in {options.out}")
    return int(bool(failed))


if __name__ == "__main__":
    # As an exception, so that the running stage ends too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
