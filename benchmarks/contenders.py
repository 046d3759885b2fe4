"""The contenders of peers.py: reading their file, and starting and stopping each."""

import contextlib
import json
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import pydantic

from upwell_server.bench.measurement import Measurement, Timing, summarize
from upwell_server.bench.servers import child, free_ports, started, upwell_serve
from upwell_server.bench.workloads import SAMPLING, TOKEN_LIMIT, WORKLOADS, BenchError, Job, select

FORMAT_VERSION = 1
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
    python, words = contender.python or sys.executable, shlex.split(contender.command)
    if contender.kind == "openai":
        (port,) = free_ports(1)
        url = f"http://127.0.0.1:{port}/v1"
        with started([word.replace("{port}", str(port)) for word in words], url, f"{url}/models") as server:
            yield server.measure
    elif contender.kind == "upwell":
        with upwell_serve(contender.model, words, python, contender.protocol) as server:
            yield server.measure
    else:
        setup = contender.model_dump(include={"kind", "model", "options"}) | {"sampling": SAMPLING}
        worker = Path(__file__).with_name("in_process.py")
        with child([python, str(worker), json.dumps(setup)], piped=True) as process:
            yield lambda job: _ask_worker(process, job)


def _ask_worker(process: subprocess.Popen[bytes], job: Job) -> Measurement:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(json.dumps(job).encode() + b"\n")
        process.stdin.flush()
    if not (answer := process.stdout.readline()):
        raise BenchError(f"it exited with {process.wait()}")
    timings, seconds = json.loads(answer)
    return summarize(job, [Timing(*timing) for timing in timings], seconds)
