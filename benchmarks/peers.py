"""Measures Upwell and its peers in turn on `upwell bench`'s workloads, and compares their medians.

    python benchmarks/peers.py benchmarks/peers.toml --output results.json

peers.toml shows how to describe contenders. Every measurement is saved as it is made, and the same
command goes on from there.
"""

import argparse
import dataclasses
import datetime
import math
import platform
import signal
import sys
import time
from pathlib import Path

from contenders import Contender, read_contenders, running
from standings import Run, best_settings, draw_chart, read_runs, table, write_runs

from upwell_client import UpwellError
from upwell_server.bench.workloads import WARM_UP, BenchError, Workload, select

# Libraries that compile for each new shape should meet a full-length prompt before the clock runs.
FULL_WARM_UP = dataclasses.replace(WARM_UP, own_tokens=128)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("contenders", type=Path, help="a TOML file of [[contender]] tables")
    add("--output", type=Path, required=True, help="the JSON file of runs; the chart goes beside it as .png")
    add("--runs", type=int, default=3, help="runs of each measurement (default: 3)")
    add("--workload", action="append", help="measure only this workload; may be repeated")
    add(
        "--only", action="append", metavar="TEXT", help="measure only contenders with TEXT in name or setting"
    )
    add("--again", action="store_true", help="first drop the saved runs of what is selected")
    add("--seconds", type=float, default=math.inf, help="begin no measurement after this long")
    add("--merge", type=Path, action="append", default=[], metavar="FILE", help="add another file's runs")
    return parser.parse_args()


def recipe(contender: Contender) -> dict[str, object]:
    """All that decides a contender's speed, short of its program's version."""
    return contender.model_dump(exclude={"workloads"})


def measure_in_turn(
    plan: list[tuple[Contender, list[Workload]]], runs: list[Run], arguments: argparse.Namespace
) -> bool:
    """Adds what `runs` lacks, in rounds, so that a slow spell of the machine does not fall on one contender.

    Returns whether every contender ran.
    """
    deadline = time.monotonic() + arguments.seconds
    failed = set()
    for round_number in range(1, arguments.runs + 1):
        for contender, workloads in plan:
            done = [run["workload"] for run in runs if run["contender"] == recipe(contender)]
            missing = [workload for workload in workloads if done.count(workload.name) < round_number]
            if not missing or contender.label in failed or time.monotonic() > deadline:
                continue
            try:
                with running(contender) as measure:
                    measure(FULL_WARM_UP.job(round_number, contender.vocab_size))
                    for workload in missing:
                        # A fresh start has cold caches, so a round's prompts can be the same for all.
                        result = measure(
                            workload.job(round_number, contender.vocab_size, contender.shared_first)
                        )
                        when = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
                        about = {"contender": recipe(contender), "workload": workload.name, "time": when}
                        runs.append(about | {"platform": platform.platform()} | dataclasses.asdict(result))
                        write_runs(arguments.output, runs)
                        speed = f"{result.tokens_per_second:.1f} tokens/s"
                        print(
                            f"run {round_number}: {contender.label}, {workload.name}: {speed}",
                            file=sys.stderr,
                        )
                        if time.monotonic() > deadline:
                            break
            except (BenchError, UpwellError, OSError) as error:
                failed.add(contender.label)
                print(f"{contender.label} failed: {error}", file=sys.stderr)
    return not failed


def compare(arguments: argparse.Namespace) -> bool:
    contenders = read_contenders(arguments.contenders)
    workloads = select(arguments.workload)
    plan = [
        (contender, [workload for workload in workloads if workload.name in contender.workloads])
        for contender in contenders
        if not arguments.only or any(text.lower() in contender.label.lower() for text in arguments.only)
    ]
    if not plan:
        raise BenchError(f"--only matches none of: {', '.join(contender.label for contender in contenders)}")
    wanted = [(recipe(contender), workload.name) for contender, chosen in plan for workload in chosen]

    runs = read_runs(arguments.output) if arguments.output.exists() else []
    if arguments.again:
        runs = [run for run in runs if (run["contender"], run["workload"]) not in wanted]
    for path in arguments.merge:
        runs += [run for run in read_runs(path) if run not in runs]
    write_runs(arguments.output, runs)
    succeeded = measure_in_turn(plan, runs, arguments)

    # Runs of a contender that has since been edited or removed stay in the file, but do not count.
    current = [run for contender in contenders for run in runs if run["contender"] == recipe(contender)]
    if standings := best_settings(current):
        print(table(standings))
        draw_chart(standings, arguments.output.with_suffix(".png"))
    done = [(run["contender"], run["workload"]) for run in runs]
    if left := sum(max(arguments.runs - done.count(measurement), 0) for measurement in wanted):
        print(f"\nMeasurements still to make: {left}. Run this again, without --again, to go on.")
    return succeeded


def main() -> None:
    # Unwind on SIGTERM too, so that the contender is stopped.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        sys.exit(0 if compare(parse_arguments()) else 1)
    except (BenchError, OSError) as error:
        sys.exit(f"peers.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
