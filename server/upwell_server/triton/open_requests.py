"""A model's part in a drain: it refuses new requests, and shows the launcher that it has open ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from upwell_engine.errors import Unavailable
from upwell_server.launcher.drain import REFUSAL, Drain


class OpenRequests:
    """Does nothing in a Triton that `upwell serve` did not start."""

    def __init__(self) -> None:
        self._drain = Drain.of_this_run()

    def sender_of(self, request: Any) -> Any:
        """The request counts as open until this has sent its last response."""
        sender = request.get_response_sender()
        return _CountedSender(sender, self._drain) if self._drain else sender

    @contextmanager
    def one_more(self) -> Iterator[None]:
        if self._drain:
            self._drain.hold()
        try:
            yield
        finally:
            if self._drain:
                self._drain.release()

    def refuse_if_draining(self) -> None:
        if self._drain and self._drain.has_begun():
            raise Unavailable(REFUSAL)

    def are_out_of_time(self) -> bool:
        return self._drain is not None and self._drain.has_expired()


class _CountedSender:
    def __init__(self, sender: Any, drain: Drain) -> None:
        drain.hold()
        self._sender, self._drain, self._is_open = sender, drain, True

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, response: Any, flags: int = 0) -> None:
        try:
            self._sender.send(response, flags)
        finally:
            # The only flag is FINAL.
            if flags and self._is_open:
                self._is_open = False
                self._drain.release()
