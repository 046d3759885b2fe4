"""Triton and the gateway: how each starts, how its death is noticed, and how it comes back."""

import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from upwell_engine.settings import EngineSettings
from upwell_server import network
from upwell_server.chat.settings import REDIS_VARIABLE
from upwell_server.control import Phase
from upwell_server.engine_process.watchdog import restart_limit
from upwell_server.gateway.settings import GatewaySettings
from upwell_server.launcher import janitor
from upwell_server.launcher.controller import Controller
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.listeners import Listeners
from upwell_server.launcher.stubs import StubWatch
from upwell_server.launcher.supervisor import Supervisor
from upwell_server.launcher.triton_log import TritonLog, show

FIRST_DELAY, LONGEST_DELAY = 0.5, 30.0
STABLE_SECONDS = 60
"""After it has served for this long, the back-off starts afresh."""
ATTEMPTS = 5
FAILING_SECONDS = 1.5
"""For the errors of the requests that are cut short to reach their clients."""


class Service(ABC):
    """Starts its process at once."""

    name: str
    timeout = EngineSettings.watchdog_timeout

    def __init__(
        self,
        supervisor: Supervisor,
        controller: Controller,
        command: Sequence[str],
        environment: Mapping[str, str],
    ) -> None:
        self._supervisor, self._controller = supervisor, controller
        self._command, self._environment = command, {**environment, **controller.environment}
        self._delay = FIRST_DELAY
        self._start()

    def wait_until_ready(self, limit: float | None = None) -> None:
        def is_ready() -> bool:
            if fault := self._death():
                raise LaunchError(fault)
            if time.monotonic() - self._started_at > (limit or math.inf):
                raise LaunchError(f"it was still loading after {limit:.0f} s (see --watchdog-timeout)")
            return self._is_ready()

        try:
            self._supervisor.wait_until(is_ready)
        except LaunchError as error:
            self._kill()
            # Only now has the whole log been read.
            raise LaunchError(self._explain(str(error))) from None
        self._ready_at = time.monotonic()
        self._load_seconds = self._ready_at - self._started_at

    def keep_alive(self) -> None:
        """Call it every IDLE_POLL_SECONDS. Raises LaunchError if it has failed and cannot come back."""
        if fault := self._fault():
            self._restart(fault)

    def _restart(self, fault: str) -> None:
        self._kill()
        if time.monotonic() - self._ready_at > STABLE_SECONDS:
            self._delay = FIRST_DELAY
        for _ in range(ATTEMPTS):
            show(f"upwell: {fault}; restarting {self.name} in {self._delay:g} s")
            self._supervisor.sleep(self._delay)
            self._delay = min(2 * self._delay, LONGEST_DELAY)
            try:
                self._start()
                self.wait_until_ready(restart_limit(self.timeout, self._load_seconds))
            except LaunchError as error:
                fault = str(error)
            else:
                return show(f"upwell: {self.name} is back")
        raise LaunchError(f"{self.name} failed to restart {ATTEMPTS} times: {fault}")

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self.child = self._supervisor.start(self.name, self._command, self._environment, self._on_line)

    def _kill(self) -> None:
        self._supervisor.kill(self.child)

    def _death(self) -> str | None:
        return self.child.ending() if self.child.has_ended() else None

    def _fault(self) -> str | None:
        return self._death()

    def _on_line(self, line: str) -> None:
        show(line)

    def _explain(self, failure: str) -> str:
        return failure

    @abstractmethod
    def _is_ready(self) -> bool: ...


class Gateway(Service):
    name = "the gateway"

    def __init__(
        self, supervisor: Supervisor, controller: Controller, settings: GatewaySettings, listeners: Listeners
    ) -> None:
        given = settings.to_dict()
        # Every user of the machine can read a command line, and the URL may hold a password.
        environment = {REDIS_VARIABLE: given.pop("redis")} if "redis" in given else {}
        host, port = listeners.gateway
        command = [sys.executable, "-P", "-m", "upwell_server", "gateway"]
        for name, value in (given | {"url": f"grpc://{listeners.grpc}", "host": host, "port": port}).items():
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
        super().__init__(supervisor, controller, command, environment)

    def _is_ready(self) -> bool:
        return any(status.model is None for status in self._controller.statuses())


class Triton(Service):
    """A dead or stuck model is its fault too, because it never restarts one."""

    name = "Triton"

    def __init__(
        self,
        supervisor: Supervisor,
        controller: Controller,
        command: Sequence[str],
        environment: Mapping[str, str],
        probes: Mapping[str, str],
        verbose: bool,
    ) -> None:
        """It is ready when each host:port in `probes` answers at its path."""
        self._probes, self._verbose = probes, verbose
        super().__init__(supervisor, controller, command, environment)

    @property
    def is_serving(self) -> bool:
        return self._log.ready and not self.child.has_ended()

    def _restart(self, fault: str) -> None:
        if not self.child.has_ended():
            # So that the other models' requests hear why they end.
            finished = self._controller.models_have_finished(Phase.ABORTING)
            self._supervisor.linger(finished, time.monotonic() + FAILING_SECONDS)
        super()._restart(fault)

    def _start(self) -> None:
        self._log, self._stubs = TritonLog(self._verbose), StubWatch()
        super()._start()

    def _kill(self) -> None:
        self._controller.tell(Phase.RESTARTING)
        super()._kill()
        janitor.free_shared_memory(self._supervisor.directory)

    def _death(self) -> str | None:
        # After a failed load, Triton itself would first wait for every other model.
        return self._log.failed_model or super()._death() or self._stubs.find_dead()

    def _fault(self) -> str | None:
        return self._death() or self._controller.find_stuck_model()

    def _on_line(self, line: str) -> None:
        self._log.take(line)

    def _explain(self, failure: str) -> str:
        return self._log.explain(failure)

    def _is_ready(self) -> bool:
        if all(network.answers(*probe) for probe in self._probes.items()):
            self._stubs.search()
            self._log.ready = True
        return self._log.ready
