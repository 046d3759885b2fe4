"""Starts a server and runs NVIDIA's perf_analyzer against `llm`, `ensemble` and an exported model.

    python benchmarks/perf.py [--short] [--concurrency N]... [-- ARGUMENTS OF upwell serve]

It exits with 1 if any run fails.
"""

import argparse
import contextlib
import csv
import io
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from benchmarks.perf_install import InstallError, install  # noqa: E402
from tests.support.serving import UPWELL, Server, serve  # noqa: E402

INPUTS = ROOT / "benchmarks" / "perf_inputs"
DEFAULT_SERVER = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization", "int8", "--speculative=none"]
CONCURRENCIES = [1, 8, 32]
SHORT_CONCURRENCIES = [4]
RUN_SECONDS = 600
# perf_analyzer takes a decoupled model only with all of these.
STREAMING = ("-i", "grpc", "--async", "--streaming")
# Three windows however they differ, since steady figures may never come on a busy machine. --request-count
# will not do: it divides by the time rounded up to whole seconds.
WINDOWS = ("--measurement-mode", "count_windows", "--stability-percentage", "999")


class RunFailed(Exception):
    """perf_analyzer reported an error, or measured nothing."""


class Target(NamedTuple):
    model: str
    inputs: Path
    streams: bool


class Result(NamedTuple):
    requests_per_second: float
    p50_ms: float
    p99_ms: float


TARGETS = [
    Target("llm", INPUTS / "llm.json", streams=True),
    Target("ensemble", INPUTS / "ensemble.json", streams=True),
    Target("text_encoder", INPUTS / "text_encoder.json", streams=False),
]


def analyze(analyzer: Path, server: Server, target: Target, clients: int, requests: int) -> Result:
    """One run, whose windows each hold at least `requests` and last at least a second."""
    transport = [*STREAMING, "-u", server.grpc_address] if target.streams else ["-u", server.http_address]
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.csv")
        command = [str(analyzer), "-m", target.model, *transport, "--input-data", str(target.inputs)]
        command += [*WINDOWS, "--measurement-request-count", str(requests)]
        command += ["--concurrency-range", str(clients), "-f", str(report)]
        try:
            ran = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=RUN_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise RunFailed(f"{shlex.join(command)} did not end within {RUN_SECONDS} s") from None
        rows = list(csv.DictReader(report.read_text().splitlines())) if report.exists() else []
    if ran.returncode or not rows or not float(rows[0]["Inferences/Second"]):
        said = ran.stdout.decode(errors="replace")
        raise RunFailed(f"{shlex.join(command)} exited with {ran.returncode}:\n{said}")
    (row,) = rows
    return Result(float(row["Inferences/Second"]), *(int(row[f"p{p} latency"]) / 1000 for p in (50, 99)))


@contextlib.contextmanager
def running_server(arguments: list[str]) -> Iterator[Server]:
    """The LLM beside the example LSTM, whose speed does not depend on training it."""
    with tempfile.TemporaryDirectory() as repository, contextlib.ExitStack() as stack:
        print("Exporting text_encoder and starting the server", file=sys.stderr)
        source = f"{ROOT}/examples/text_encoder/model.py:build"
        export = [*UPWELL, "export", source, "--name", "text_encoder", "--repository", repository]
        if subprocess.run(export, stdout=subprocess.DEVNULL).returncode:
            raise RunFailed("text_encoder was not exported")
        models = [target.model for target in TARGETS]
        try:
            server = stack.enter_context(serve(*arguments, "--model-repository", repository, models=models))
        except AssertionError:
            raise RunFailed("the server did not start") from None
        yield server
        # Stopping prints the server's log, which is of use only after a failure.
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()


def run_all(analyzer: Path, server: Server, concurrencies: list[int], requests_per_client: int) -> int:
    """Prints a row for each run, and returns how many failed."""
    failures = 0
    print(f"{'model':14}{'clients':>8}{'requests/s':>12}{'p50 ms':>10}{'p99 ms':>10}")
    for target in TARGETS:
        for clients in concurrencies:
            print(f"{target.model:14}{clients:8}", end="", flush=True)
            try:
                result = analyze(analyzer, server, target, clients, clients * requests_per_client)
            except RunFailed as error:
                failures += 1
                print(f"{'FAILED':>12}\n{error}")
            else:
                print(f"{result.requests_per_second:12.2f}{result.p50_ms:10.1f}{result.p99_ms:10.1f}")
    return failures


def client_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--short", action="store_true", help="4 clients and smaller windows, as in CI")
    parser.add_argument(
        "--concurrency", type=client_count, action="append", metavar="N", help="default: 1, 8 and 32"
    )
    parser.add_argument("server", nargs="*", default=DEFAULT_SERVER, help="default: int8 SmolLM2-135M")
    arguments = parser.parse_args()
    concurrencies = arguments.concurrency or (SHORT_CONCURRENCIES if arguments.short else CONCURRENCIES)
    # The server has a process group of its own, so only unwinding stops it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        analyzer = install()
        with running_server(arguments.server) as server:
            if failures := run_all(analyzer, server, concurrencies, 1 if arguments.short else 4):
                raise RunFailed(f"{failures} of {len(TARGETS) * len(concurrencies)} runs failed")
    except (InstallError, RunFailed) as error:
        sys.exit(f"perf: {error}")


if __name__ == "__main__":
    main()
