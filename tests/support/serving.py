"""Runs the real `upwell serve` on free loopback ports."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from upwell_server.engine_process.server import REPORT_SECONDS

UPWELL = (sys.executable, "-m", "upwell_server")
READY_LINE = "Upwell is ready"
START_SECONDS = 240
# Below the ephemeral range, where no outgoing connection can take one before its server binds.
# Parallel workers each have their own.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = range(10_000 + WORKER, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def free_ports(count):
    ports = set()
    while len(ports) < count:
        # Not the shared generator, which tests seed.
        port = random.SystemRandom().choice(PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def wait_for(condition, seconds=60):
    """Polls `condition`, and returns its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not hold within {seconds} s"
        time.sleep(0.05)
    return value


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def read_metric(text, name, **labels):
    """The sum of the samples called `name` that carry `labels`; 0 if there are none."""
    families = text_string_to_metric_families(text)
    # The parser adds _total to a counter that lacks it, as Triton's own do.
    names = (name, f"{name}_total")
    samples = (sample for family in families for sample in family.samples if sample.name in names)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Server:
    def __init__(self, process, ports, log_path):
        self.process = process
        self.pid = process.pid
        self.http_port, self.grpc_port, self.metrics_port, self.gateway_port = ports
        self.http_address = f"127.0.0.1:{self.http_port}"
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        self.http_url = f"http://{self.http_address}"
        self.grpc_url = f"grpc://{self.grpc_address}"
        self.metrics_url = f"http://127.0.0.1:{self.metrics_port}/metrics"
        self.gateway_url = f"http://127.0.0.1:{self.gateway_port}"
        self._log_path = log_path
        # Building a client takes far longer than a request. An idle connection would delay Triton's exit.
        self._http = httpx.Client(
            timeout=START_SECONDS, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
        )

    @property
    def log(self):
        """All that the command has printed so far."""
        return self._log_path.read_text(errors="replace")

    def wait_until_ready(self):
        wait_for(lambda: self.process.poll() is not None or READY_LINE in self.log, START_SECONDS)
        assert READY_LINE in self.log, f"upwell serve exited with {self.process.returncode}:\n{self.log}"

    @contextlib.contextmanager
    def restarting(self, service="Triton"):
        """The block ends once `service` has restarted. The list that it yields then holds the causes."""
        seen, causes = len(self.log), []
        yield causes
        back = f"upwell: {service} is back"
        wait_for(lambda: self.process.poll() is not None or back in self.log[seen:], START_SECONDS)
        assert self.process.poll() is None, self.log
        causes += re.findall(f"upwell: (.*); restarting {service} in ", self.log[seen:])

    def metric(self, name, **labels):
        return read_metric(self._http.get(self.metrics_url).text, name, **labels)

    def settle(self):
        """Waits for the engine's periodic reports to catch up, so that a baseline holds all earlier work."""

        def read():
            return [line for line in self._http.get(self.metrics_url).iter_lines() if line.startswith("llm_")]

        def is_steady():
            earlier = read()
            time.sleep(3 * REPORT_SECONDS)
            return read() == earlier

        wait_for(is_steady)

    def is_ready(self, model):
        return self._http.get(f"{self.http_url}/v2/models/{model}/ready").status_code == 200

    def load(self, model):
        self._control(model, "load")

    def unload(self, model):
        """Returns once Triton has finished unloading, which its own call does not wait for."""
        self._control(model, "unload")
        wait_for(lambda: self._states(model).isdisjoint({"READY", "UNLOADING"}))

    def _control(self, model, action):
        response = self._http.post(f"{self.http_url}/v2/repository/models/{model}/{action}")
        assert response.status_code == 200, response.text

    def _states(self, model):
        index = self._http.post(f"{self.http_url}/v2/repository/index").json()
        return {entry.get("state") for entry in index if entry["name"] == model}

    def processes(self):
        """Every live process that the launcher has started, directly or not, as `psutil.Process`."""
        found = set(psutil.Process(self.pid).children(recursive=True))
        # The engine outlives the model that started it, and then has another parent.
        runs = {_run_directory(process) for process in found} - {None}
        return found | {process for process in psutil.process_iter() if _run_directory(process) in runs}

    def process_with(self, word):
        """The one process whose command line holds `word`."""
        (only,) = (process for process in self.processes() if word in _command_line(process))
        return only

    def engine(self):
        return self.process_with("upwell_server.engine_process")

    def engines(self):
        found = (each for each in self.processes() if "upwell_server.engine_process" in _command_line(each))
        return set(filter(is_alive, found))

    def stop(self, number=signal.SIGTERM):
        """Signals the launcher, and returns its exit code."""
        self.process.send_signal(number)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()


def _command_line(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _run_directory(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get("UPWELL_RUN_DIRECTORY")


@contextlib.contextmanager
def ended_if_we_die(process):
    """If the test run is killed inside this block, the pipe closes and `process` gets SIGTERM."""
    script = f"read _; kill {process.pid}"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


@contextlib.contextmanager
def serve(*arguments, models=None, gateway=False, wait=True, env=None, cwd=None, command=UPWELL):
    """Runs `upwell serve ARGUMENTS` and yields a `Server`.

    `models` lists the only Triton models to load, and lets the test load and unload others.
    The gateway costs a second or two of CPU, so it starts only with `gateway=True`.
    `env` is added to the environment. With `wait=False` the server may not be ready, or may have failed.
    """
    ports = free_ports(4)
    kinds = ("http", "grpc", "metrics", "gateway")
    flags = [f"--{kind}-port={port}" for kind, port in zip(kinds, ports, strict=True)]
    if not gateway:
        flags.append("--no-gateway")
    if models is not None:
        flags += ["--triton-arg=--model-control-mode=explicit"]
        flags += [f"--triton-arg=--load-model={model}" for model in models]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*command, "serve", *flags, *map(str, arguments)],
            env=os.environ | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        server = Server(process, ports, Path(log.name))
        try:
            with ended_if_we_die(process):
                if wait:
                    server.wait_until_ready()
                yield server
        finally:
            # A second signal skips the seconds that Triton takes to unload.
            process.send_signal(signal.SIGINT)
            server.stop()
            # pytest shows this when the test fails.
            print(server.log)
