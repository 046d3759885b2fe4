"""One run of the server, from the first check to the last process."""

import json
import resource
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from upwell_server.gateway.settings import GatewaySettings
from upwell_server.launcher import lost_engine, network, repository
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.gateway import start_gateway
from upwell_server.launcher.heartbeats import HeartbeatWatch
from upwell_server.launcher.installation import find_installation
from upwell_server.launcher.listeners import Listeners
from upwell_server.launcher.shutdown import drain
from upwell_server.launcher.stubs import StubWatch
from upwell_server.launcher.supervisor import Child, Supervisor
from upwell_server.launcher.triton_log import LOG_ENVIRONMENT, TritonLog, show

DOWNLOAD_SCRIPT = "upwell_server.launcher.download"
EXAMPLE_REQUEST = {
    "text_input": "The three laws of motion are",
    "stream": True,
    "max_tokens": 48,
    "temperature": 0,
}


@dataclass(frozen=True, kw_only=True)
class Launch:
    settings: repository.LlmSettings | None
    """None serves the user's repositories alone."""
    repositories: Sequence[Path]
    listeners: Listeners
    gateway: GatewaySettings | None
    drain_timeout: int
    tritonserver: str | None
    triton_arguments: Sequence[str]
    verbose: bool

    def run(self) -> None:
        """Serves until a stop signal. Raises LaunchError if the server cannot start, or dies."""
        log = TritonLog(self.verbose)
        # Children inherit it. Each open request is a socket, and the usual 1,024 is less than a full queue.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        try:
            with Supervisor() as supervisor:
                self.listeners.require_free(self.gateway is not None)
                self._start_triton(supervisor, log)
                # It starts while the models load, and stops before Triton does.
                gateway = listening = None
                if self.gateway:
                    gateway, listening = start_gateway(
                        supervisor, self.gateway, *self.listeners.gateway, f"grpc://{self.listeners.grpc}"
                    )
                self._wait_for_triton(supervisor, log)
                if listening:
                    supervisor.wait_until(listening.is_set)
                stubs = StubWatch()
                stubs.check()
                print(self._welcome(), flush=True)
                self._serve(supervisor, gateway, stubs)
        except LaunchError as error:
            # Only now has the whole log been read.
            raise LaunchError(log.explain(str(error))) from None

    def _serve(self, supervisor: Supervisor, gateway: Child | None, stubs: StubWatch) -> None:
        timeout = self.settings.engine.watchdog_timeout if self.settings else 0
        heartbeats = HeartbeatWatch(supervisor.directory, timeout)

        def check() -> None:
            stubs.check()
            heartbeats.check()
            lost_engine.check(supervisor.directory)

        seconds = 0
        try:
            if supervisor.serve(check) == signal.SIGTERM:
                seconds = self.drain_timeout
            else:
                show("upwell: stopping; Ctrl-C skips the wait")
        finally:
            # After a failure too, so that open requests hear why they end.
            deadline = time.monotonic() + seconds
            drain(supervisor, gateway, deadline)
        if self.repositories:
            # Only Triton knows of the requests to the user's models.
            supervisor.extend_grace(deadline)

    def _start_triton(self, supervisor: Supervisor, log: TritonLog) -> None:
        triton = find_installation(self.tritonserver, supervisor.directory)
        command = [
            *triton.command,
            *(f"--model-repository={path}" for path in self._prepare_repositories(supervisor)),
            *self._triton_flags(supervisor.shared_memory_prefix),
            *self.triton_arguments,
        ]
        environment = {**triton.environment, **LOG_ENVIRONMENT, "UPWELL_PYTHON": sys.executable}
        supervisor.start("Triton", command, environment, log.take)

    def _wait_for_triton(self, supervisor: Supervisor, log: TritonLog) -> None:
        def ready() -> bool:
            # Triton itself would first wait for every other model to load or fail.
            if log.failed_model:
                raise LaunchError(log.failed_model)
            return network.answers(str(self.listeners.http), "/v2/health/ready")

        supervisor.wait_until(ready)
        # Triton opens its listeners one by one, the metrics last, unless a flag moves or removes them.
        if not any("metrics" in argument for argument in self.triton_arguments):
            supervisor.wait_until(lambda: network.answers(str(self.listeners.metrics), "/metrics"))
        log.ready = True

    def _prepare_repositories(self, supervisor: Supervisor) -> list[Path]:
        ours = [repository.packaged_repository()] if self.settings else []
        repository.require_distinct_models([*ours, *self.repositories])
        links = repository.link_repositories(supervisor.directory, self.repositories)
        if self.settings is None:
            return links
        # Downloading ahead of Triton lets the progress bar reach the terminal.
        model, draft = self.settings.engine.model, self.settings.engine.speculative
        checkpoints = [model, draft] if draft and draft != "ngram" else [model]
        supervisor.run_step("the download", [sys.executable, "-P", "-m", DOWNLOAD_SCRIPT, *checkpoints])
        print(f"upwell: loading {model}", file=sys.stderr, flush=True)
        return [repository.write_repository(supervisor.directory / "model_repository", self.settings), *links]

    def _triton_flags(self, shared_memory_prefix: str) -> list[str]:
        return [
            *self.listeners.triton_flags(),
            f"--backend-config=python,shm-region-prefix-name={shared_memory_prefix}",
            # When to give up is the launcher's decision.
            f"--exit-timeout-secs={self.drain_timeout + 30}",
            # Every model waits for the one engine, so they might as well all start at once.
            "--model-load-thread-count=16",
            # Completing a configuration starts its model twice. Ours are complete; the user's may not be.
            *([] if self.repositories else ["--disable-auto-complete-config"]),
            f"--log-info={self.verbose}",
            f"--log-warning={self.verbose}",
        ]

    def _welcome(self) -> str:
        http, grpc, metrics, gateway = vars(self.listeners).values()
        lines = [
            "Upwell is ready. Ctrl-C stops it.",
            f"  HTTP     http://{http}",
            f"  gRPC     grpc://{grpc}",
            f"  Metrics  http://{metrics}/metrics",
        ]
        if self.gateway:
            lines.append(f"  Gateway  http://{gateway} for TGI and Ollama clients, with /v1 for OpenAI's")
        if not http.is_loopback:
            lines.append(f"Warning: HTTP and gRPC ask for no key, and are open on {http.address}.")
        elif not gateway.is_loopback:
            lines.append("HTTP and gRPC ask for no key, so they are on loopback. --triton-host moves them.")
        if self.settings:
            url = f"http://{http}/v2/models/llm/generate_stream"
            curl = shlex.join(["curl", "-N", url, "-d", json.dumps(EXAMPLE_REQUEST)])
            lines += ["Stream an answer:", f"  {curl}"]
        return "\n".join(lines)
