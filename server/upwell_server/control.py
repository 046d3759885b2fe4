"""The one channel between `upwell serve` and its children, and a child's end of it.

The launcher sends its `Orders` over a Unix socket, again and again. The gateway and each LLM model obey
them, and then answer with a `Status`. That answer is their heartbeat.
"""

import os
import socket
import threading
from collections.abc import Callable
from enum import IntEnum

from upwell_server.engine_process.channel import Channel
from upwell_server.engine_process.protocol import Message

SOCKET_VARIABLE = "UPWELL_CONTROL_SOCKET"
REFUSAL = "the server is shutting down; try again"
CUT_SHORT = "the server shut down before the answer was complete; try again"


class Phase(IntEnum):
    SERVING = 0
    RESTARTING = 1
    """A new Triton is on its way."""
    DRAINING = 2
    """New requests are refused."""
    CLOSING = 3
    """The models have finished, so the gateway exits after its last request."""
    EXPIRED = 4
    """Open requests are failed."""
    ABORTING = 5
    """The models fail their open requests, because Triton is about to be restarted. The gateway stays."""


class Orders(Message):
    phase: Phase = Phase.SERVING
    stuck_models: tuple[str, ...] = ()
    """Those of the child's own LLM."""


class Status(Message):
    phase: Phase
    """The one that the child is in, so that a request is either refused or counted as open."""
    model: str | None = None
    """None for the gateway."""
    llm: str | None = None
    """The served name of the model's engine."""
    has_open_requests: bool = False
    is_well: bool = True
    timeout: int = 0
    """Seconds for which it may be silent or unwell. 0 means no limit."""
    failure: str | None = None
    """Why its engine cannot come back."""


class Heartbeat:
    """Calls `obey` on a thread of its own. Does nothing in a process that `upwell serve` did not start."""

    def __init__(self, obey: Callable[[Phase], Status]) -> None:
        self._orders = Orders()
        self.is_supervised = SOCKET_VARIABLE in os.environ
        if self.is_supervised:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(os.environ[SOCKET_VARIABLE])
            self._channel = Channel(connection, Orders)
            self._thread = threading.Thread(target=self._run, args=[obey], name="heartbeat", daemon=True)
            self._thread.start()

    def stuck_models(self) -> tuple[str, ...]:
        return self._orders.stuck_models

    def close(self) -> None:
        if self.is_supervised:
            self._channel.cut()
            self._thread.join()

    def _run(self, obey: Callable[[Phase], Status]) -> None:
        while received := self._channel.receive():
            for self._orders in received:
                self._channel.post(obey(self._orders.phase))
        self._channel.close()
