"""Starts a server on free loopback ports for a measurement, and stops it afterwards."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import httpx
import psutil

from upwell_server.bench.measurement import Measurement, measure
from upwell_server.bench.targets import connect
from upwell_server.bench.workloads import BenchError, Job

START_SECONDS = 600
MARK_VARIABLE = "UPWELL_BENCH_SERVER"
"""Every process of a server inherits it. The engine need not descend from the launcher."""
# Below those that Linux hands to any connection, one of which could take a port before the server binds it.
PORTS = range(20000, 32768)


@dataclass(frozen=True)
class Server:
    pid: int
    url: str

    def measure(self, job: Job) -> Measurement:
        async def run() -> Measurement:
            async with connect(self.url) as target:
                return await measure(job, target.send)

        return asyncio.run(run())

    def memory(self) -> int:
        """Resident bytes of all its processes. A shared page is divided among those that map it."""
        own, total = psutil.Process(self.pid), 0
        mark, family = own.environ()[MARK_VARIABLE], {own, *own.children()}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process in family or process.environ().get(MARK_VARIABLE) == mark:
                    total += process.memory_full_info().pss
        return total


@contextlib.contextmanager
def upwell_serve(
    model: str, flags: Sequence[str], python: str = sys.executable, protocol: str = "grpc"
) -> Iterator[Server]:
    http_port, grpc_port, metrics_port = free_ports(3)
    ports = [f"--http-port={http_port}", f"--grpc-port={grpc_port}", f"--metrics-port={metrics_port}"]
    command = [python, "-P", "-m", "upwell_server", "serve", *ports, "--no-gateway", *flags, "--", model]
    http_url = f"http://127.0.0.1:{http_port}"
    url = http_url if protocol == "http" else f"grpc://127.0.0.1:{grpc_port}"
    with started(command, url, f"{http_url}/v2/health/ready") as server:
        yield server


def free_ports(count: int) -> list[int]:
    ports = []
    for port in random.SystemRandom().sample(PORTS, 100 + count):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise BenchError(f"found no free port on 127.0.0.1 from {PORTS.start} to {PORTS.stop - 1}")


@contextlib.contextmanager
def started(command: list[str], url: str, ready_url: str) -> Iterator[Server]:
    with child(command) as process:
        _wait_until_ready(process, ready_url)
        yield Server(process.pid, url)


@contextlib.contextmanager
def child(command: list[str], piped: bool = False) -> Iterator[subprocess.Popen[bytes]]:
    """A BenchError in the block gains the end of the child's log. Nothing of the child runs afterwards."""
    with tempfile.TemporaryFile() as log:
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if piped else (subprocess.DEVNULL, log)
        env = os.environ | {MARK_VARIABLE: os.urandom(8).hex()}
        process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=log, env=env, process_group=0)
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


def _wait_until_ready(process: subprocess.Popen[bytes], ready_url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while True:
            with contextlib.suppress(httpx.TransportError):
                if client.get(ready_url).is_success:
                    return
            if process.poll() is not None:
                raise BenchError(f"it exited with {process.returncode} before it was ready")
            if time.monotonic() > deadline:
                raise BenchError(f"{ready_url} did not answer within {START_SECONDS} s")
            time.sleep(0.1)
