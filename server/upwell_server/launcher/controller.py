"""The launcher's end of the control channel."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from upwell_server.control import SOCKET_VARIABLE, Orders, Phase, Status
from upwell_server.engine_process.channel import Channel
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.supervisor import IDLE_POLL_SECONDS
from upwell_server.launcher.triton_log import show

QUIET_SECONDS = 0.25
"""Between two steps of an ensemble, no model has the request."""


@dataclass
class _Peer:
    status: Status
    silent_seconds: float = 0.0
    """Counted in looks, which forgives a pause of the whole machine."""


class Controller:
    def __init__(self, run_directory: Path) -> None:
        self.environment = {SOCKET_VARIABLE: str(run_directory / "control")}
        self._orders = Orders()
        self._channels: set[Channel] = set()
        self._failed: set[str | None] = set()
        self._peers: dict[Channel, _Peer] = {}
        # So that no child hears older orders after newer ones.
        self._telling = threading.Lock()
        listener = socket.create_server(self.environment[SOCKET_VARIABLE], family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def statuses(self) -> list[Status]:
        return [peer.status for peer in self._peers.copy().values()]

    def tell(self, phase: Phase, stuck: Sequence[Status] = ()) -> None:
        with self._telling:
            self._orders = Orders(phase)
            for channel in self._channels:
                llm = peer.status.llm if (peer := self._peers.get(channel)) else None
                channel.post(Orders(phase, tuple(str(each.model) for each in stuck if each.llm == llm)))

    def find_stuck_model(self) -> str | None:
        """Call it every IDLE_POLL_SECONDS. Half a timeout fails readiness, and a whole one is returned."""
        self._require_an_engine()
        stuck, fault = [], None
        for peer in self._peers.copy().values():
            status, seconds = peer.status, peer.silent_seconds
            if status.model and 0 < status.timeout / 2 <= seconds:
                stuck.append(status)
            if 0 < status.timeout <= seconds:
                fault = (
                    f"the process of the model {status.model} has been stuck for {status.timeout} s "
                    "(--watchdog-timeout)"
                )
            peer.silent_seconds += IDLE_POLL_SECONDS
        self.tell(Phase.SERVING, stuck)
        return fault

    def models_have_finished(self, phase: Phase) -> Callable[[], bool]:
        """Begins `phase`. The condition holds once every model has heard, and has no open request."""
        self.tell(phase)
        last_busy = time.monotonic()

        def condition() -> bool:
            nonlocal last_busy
            if any(each.phase != phase or each.has_open_requests for each in self.statuses() if each.model):
                last_busy = time.monotonic()
            self.tell(phase)
            return time.monotonic() - last_busy > QUIET_SECONDS

        return condition

    def _require_an_engine(self) -> None:
        """While another LLM serves, one that cannot restart only goes on trying."""
        models = [each for each in self.statuses() if each.model]
        failures = {each.llm: each.failure for each in models if each.failure}
        if failures and all(each.llm in failures for each in models):
            raise LaunchError(next(iter(failures.values())))
        for llm in failures.keys() - self._failed:
            show(f"upwell: {llm}: {failures[llm]}")
        self._failed = set(failures)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            channel = Channel(listener.accept()[0], Status)
            threading.Thread(target=self._listen, args=[channel], daemon=True).start()

    def _listen(self, channel: Channel) -> None:
        with self._telling:
            self._channels.add(channel)
            channel.post(self._orders)
        while received := channel.receive():
            peer = self._peers.setdefault(channel, _Peer(received[-1]))
            peer.status = received[-1]
            if any(status.is_well for status in received):
                peer.silent_seconds = 0.0
        with self._telling:
            self._channels.remove(channel)
        self._peers.pop(channel, None)
        channel.close()
