"""One run of the server, from the first check to the last process."""

import json
import math
import resource
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from upwell_server.control import Phase
from upwell_server.gateway.settings import GatewaySettings
from upwell_server.launcher import llms, repository
from upwell_server.launcher.controller import Controller
from upwell_server.launcher.exports import Export
from upwell_server.launcher.installation import find_installation
from upwell_server.launcher.listeners import Listeners
from upwell_server.launcher.services import FAILING_SECONDS, Gateway, Service, Triton
from upwell_server.launcher.supervisor import GRACE_SECONDS, Supervisor
from upwell_server.launcher.triton_log import LOG_ENVIRONMENT, show
from upwell_server.triton.packaged import packaged_repository
from upwell_server.triton.settings_file import ADAPTERS_NAME, SHARES_VARIABLE, llms_without_share

OWN_REPOSITORY = "model_repository"
EXAMPLE_REQUEST = {
    "text_input": "The three laws of motion are",
    "stream": True,
    "max_tokens": 48,
    "temperature": 0,
}


@dataclass(frozen=True, kw_only=True)
class Launch:
    llms: Sequence[repository.LlmSettings]
    exports: Sequence[Export]
    repositories: Sequence[Path]
    listeners: Listeners
    gateway: GatewaySettings | None
    drain_timeout: int
    tritonserver: str | None
    triton_arguments: Sequence[str]
    verbose: bool

    def run(self) -> None:
        """Serves until a stop signal. Raises LaunchError if the server cannot start, or come back."""
        # Children inherit it. Each open request is a socket, and the usual 1,024 is less than a full queue.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.listeners.require_free(self.gateway is not None)
        with Supervisor() as supervisor:
            controller = Controller(supervisor.directory)
            triton = self._start_triton(supervisor, controller)
            gateway = Gateway(supervisor, controller, self.gateway, self.listeners) if self.gateway else None
            services: list[Service] = [gateway, triton] if gateway else [triton]
            for service in services:
                service.wait_until_ready()
            print(self._welcome(supervisor.directory / OWN_REPOSITORY), flush=True)

            def keep_alive() -> None:
                for service in services:
                    service.keep_alive()

            seconds = 0
            try:
                if supervisor.serve(keep_alive) == signal.SIGTERM:
                    seconds = self.drain_timeout
                else:
                    show("upwell: stopping; Ctrl-C skips the wait")
            finally:
                # After a failure too, so that open requests hear why they end.
                deadline = time.monotonic() + seconds
                _drain(supervisor, controller, gateway, deadline)
                # Triton acts on no signal while it loads.
                if triton.is_serving:
                    triton.child.process.terminate()
                    # Only Triton knows of the requests to the user's models.
                    end = max(
                        deadline if self.repositories or self.exports else 0, time.monotonic() + GRACE_SECONDS
                    )
                    supervisor.linger(triton.child.has_ended, end)

    def _start_triton(self, supervisor: Supervisor, controller: Controller) -> Triton:
        installation = find_installation(self.tritonserver, supervisor.directory)
        repositories, shares = self._prepare_repositories(supervisor)
        command = [
            *installation.command,
            *(f"--model-repository={path}" for path in repositories),
            *self._triton_flags(supervisor.shared_memory_prefix),
            *self.triton_arguments,
        ]
        environment = {**installation.environment, **LOG_ENVIRONMENT, "UPWELL_PYTHON": sys.executable}
        environment[SHARES_VARIABLE] = json.dumps(shares)
        probes = {str(self.listeners.http): "/v2/health/ready"}
        # Triton opens its listeners one by one, the metrics last, unless a flag moves or removes them.
        if not any("metrics" in argument for argument in self.triton_arguments):
            probes[str(self.listeners.metrics)] = "/metrics"
        triton = Triton(supervisor, controller, command, environment, probes, self.verbose)
        if self.llms:
            triton.timeout = self.llms[0].engine.watchdog_timeout
        return triton

    def _prepare_repositories(self, supervisor: Supervisor) -> tuple[list[Path], dict[str, float]]:
        """With the share of memory of each LLM in the user's own."""
        packaged = [packaged_repository()] if self.llms else []
        # Also asked before the downloads, so that a mistake does not wait for them.
        repository.require_distinct_models([*packaged, *self.repositories])
        ours = supervisor.directory / OWN_REPOSITORY
        links = repository.link_repositories(supervisor.directory, self.repositories)
        # In the other modes, only the operator knows which will be loaded together.
        loads_all = not {"explicit", "poll"} & {each.split("=")[-1].lower() for each in self.triton_arguments}
        own, shares = llms.prepare(supervisor, self.llms, llms_without_share(links) if loads_all else {})
        if own:
            repository.write_repository(ours, *own)
        ours.mkdir(exist_ok=True)
        for export in self.exports:
            export.install(supervisor, ours)
        repository.require_distinct_models([ours, *self.repositories])
        if names := [*(llm.engine.model for llm in self.llms), *(each.source for each in self.exports)]:
            show(f"upwell: loading {', '.join(names)}")
        return [*([ours] if names else []), *links], shares

    def _triton_flags(self, shared_memory_prefix: str) -> list[str]:
        return [
            *self.listeners.triton_flags(),
            f"--backend-config=python,shm-region-prefix-name={shared_memory_prefix}",
            # When to give up is the launcher's decision.
            f"--exit-timeout-secs={self.drain_timeout + 30}",
            # Every model waits for an engine, so they might as well all start at once.
            "--model-load-thread-count=16",
            # Completing a configuration starts its model twice. Ours are complete; the user's may not be.
            *([] if self.repositories else ["--disable-auto-complete-config"]),
            f"--log-info={self.verbose}",
            f"--log-warning={self.verbose}",
        ]

    def _welcome(self, ours: Path) -> str:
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
        lines += self._listing(ours)
        if self.llms:
            url = f"http://{http}/v2/models/llm/generate_stream"
            curl = shlex.join(["curl", "-N", url, "-d", json.dumps(EXAMPLE_REQUEST)])
            lines += ["Stream an answer:", f"  {curl}"]
        return "\n".join(lines)

    def _listing(self, ours: Path) -> list[str]:
        names = {llm.name: llm.triton_name for llm in self.llms}
        for export in self.exports:
            ensembles = (f"{export.triton_name}_{kind}" for kind in ("pair", "text", "image"))
            names[export.name] = next(
                (each for each in ensembles if (ours / each).is_dir()), export.triton_name
            )
        lines = []
        if len(names) > 1 or self.exports:
            lines += ["Models, with their names on Triton's ports:"]
            lines += [f"  {name}  ({in_triton})" for name, in_triton in names.items()]
        for llm in self.llms:
            if (file := ours / llm.triton_name / "1" / ADAPTERS_NAME).exists():
                lines += [f"To change the adapters of {llm.name}, edit {llm.adapters_file or file}"]
        return lines


def _drain(supervisor: Supervisor, controller: Controller, gateway: Gateway | None, deadline: float) -> None:
    """Refuses new requests, and waits for open ones. Those still open at `deadline` get an error.

    Triton's own shutdown will not do. While any HTTP connection is open it goes on taking work, and then it
    stops the later steps of an ensemble under the streams that still need them.
    """

    def gateway_has_ended() -> bool:
        return gateway is None or gateway.child.has_ended()

    finished = controller.models_have_finished(Phase.DRAINING)
    supervisor.linger(lambda: all(each.phase == Phase.DRAINING for each in controller.statuses()), deadline)
    seconds = deadline - time.monotonic()
    if seconds > 0 and any(each.has_open_requests for each in controller.statuses()):
        show(f"upwell: open requests have {math.ceil(seconds)} s to finish; Ctrl-C ends them now")
    # The gateway stays for now, to answer liveness probes while Triton's own clients finish.
    supervisor.linger(finished, deadline)
    controller.tell(Phase.CLOSING)
    supervisor.linger(gateway_has_ended, deadline)
    failed = controller.models_have_finished(Phase.EXPIRED)
    supervisor.linger(lambda: failed() and gateway_has_ended(), time.monotonic() + FAILING_SECONDS)
