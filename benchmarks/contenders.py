"""The contenders of peers.py: reading their file, and starting and stopping each."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

import httpx
import pydantic

from upwell_server.bench.measurement import Measurement, Timing, measure, summarize
from upwell_server.bench.targets import connect
from upwell_server.bench.workloads import SAMPLING, TOKEN_LIMIT, WORKLOADS, BenchError, Job, select

FORMAT_VERSION = 1
START_SECONDS = 600
Run = Callable[[Job], Measurement]


class Contender(pydantic.BaseModel, extra="forbid"):
    """One way to run one program. Of those that share a name, the best on each workload counts."""

    name: str
    setting: str = ""
    kind: Literal["upwell", "openai", "offline", "openvino", "transformers"]
    model: str = ""
    command: str = ""
    """For `openai`, the server's command line, with `{port}` in it. For `upwell`, flags of `upwell serve`."""
    protocol: Literal["grpc", "http"] = "grpc"
    python: str = ""
    options: dict[str, Any] = {}
    workloads: list[str] = list(WORKLOADS)
    shared_first: bool = False
    vocab_size: int = TOKEN_LIMIT

    @property
    def label(self) -> str:
        return f"{self.name} ({self.setting})" if self.setting else self.name


def read_contenders(path: Path) -> list[Contender]:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{path} is not TOML in UTF-8: {error}") from None
    if (version := content.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise BenchError(f"{path} has format version {version}; this program reads version {FORMAT_VERSION}")
    entries = content.pop("contender", None)
    if not entries or not isinstance(entries, list):
        raise BenchError(f"{path} has no [[contender]] table")
    contenders: dict[str, Contender] = {}
    for number, entry in enumerate(entries, 1):
        try:
            contender = Contender.model_validate(content | entry)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise BenchError(f"{path}, contender {number}: {fault['loc'][0]}: {fault['msg']}") from None
        contender.workloads = [workload.name for workload in select(contender.workloads)]
        if contender.kind == "openai" and "{port}" not in contender.command:
            raise BenchError(f"{path}: the command of {contender.label} must hold {{port}}")
        if contender.kind != "openai" and not contender.model:
            raise BenchError(f"{path}: {contender.label} needs a model")
        if contenders.setdefault(contender.label, contender) is not contender:
            raise BenchError(f"{path}: {contender.label} is there twice; give each its own setting")
    return list(contenders.values())


@contextlib.contextmanager
def running(contender: Contender) -> Iterator[Run]:
    """Starts the contender and yields the function that measures it. Nothing of it runs afterwards."""
    port, grpc_port, metrics_port = _free_ports(3)
    http_url = f"http://127.0.0.1:{port}"
    if contender.kind == "openai":
        command = [word.replace("{port}", str(port)) for word in shlex.split(contender.command)]
        with _child(command) as process:
            yield _served(process, f"{http_url}/v1", f"{http_url}/v1/models")
    elif contender.kind == "upwell":
        ports = [f"--http-port={port}", f"--grpc-port={grpc_port}", f"--metrics-port={metrics_port}"]
        serve = [contender.python or sys.executable, "-m", "upwell_server", "serve", contender.model]
        url = http_url if contender.protocol == "http" else f"grpc://127.0.0.1:{grpc_port}"
        with _child([*serve, *ports, "--no-gateway", *shlex.split(contender.command)]) as process:
            yield _served(process, url, f"{http_url}/v2/health/ready")
    else:
        setup = contender.model_dump(include={"kind", "model", "options"}) | {"sampling": SAMPLING}
        worker = Path(__file__).with_name("in_process.py")
        with _child(
            [contender.python or sys.executable, str(worker), json.dumps(setup)], piped=True
        ) as process:
            yield lambda job: _ask_worker(process, job)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def _child(command: list[str], piped: bool = False) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryFile() as log:
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if piped else (subprocess.DEVNULL, log)
        process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=log, process_group=0)
        try:
            yield process
        except BenchError as error:
            raise BenchError(f"{error}\n{_tail(log)}") from None
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _tail(log: IO[bytes]) -> str:
    log.seek(0)
    return "\n".join(f"    {line:.300}" for line in log.read().decode(errors="replace").splitlines()[-10:])


def _served(process: subprocess.Popen[bytes], url: str, ready_url: str) -> Run:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while True:
            with contextlib.suppress(httpx.TransportError):
                if client.get(ready_url).is_success:
                    break
            if process.poll() is not None:
                raise BenchError(f"it exited with {process.returncode} before it was ready")
            if time.monotonic() > deadline:
                raise BenchError(f"{ready_url} did not answer within {START_SECONDS} s")
            time.sleep(0.1)

    async def run(job: Job) -> Measurement:
        async with connect(url) as target:
            return await measure(job, target.send)

    return lambda job: asyncio.run(run(job))


def _ask_worker(process: subprocess.Popen[bytes], job: Job) -> Measurement:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(json.dumps(job).encode() + b"\n")
        process.stdin.flush()
    if not (answer := process.stdout.readline()):
        raise BenchError(f"it exited with {process.wait()}")
    timings, seconds = json.loads(answer)
    return summarize(job, [Timing(*timing) for timing in timings], seconds)
