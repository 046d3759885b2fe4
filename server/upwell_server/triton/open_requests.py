"""A model's part in a drain: it refuses new requests, and knows whether it has open ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from upwell_engine.errors import Unavailable
from upwell_server.control import REFUSAL, Phase


class OpenRequests:
    def __init__(self) -> None:
        self.phase = Phase.SERVING
        self._open: set[object] = set()

    def __len__(self) -> int:
        return len(self._open)

    def sender_of(self, request: Any) -> Any:
        """The request counts as open until this has sent its last response."""
        return _CountedSender(request.get_response_sender(), self._open)

    @contextmanager
    def one_more(self) -> Iterator[None]:
        self._open.add(mark := object())
        try:
            yield
        finally:
            self._open.remove(mark)

    def refuse_if_draining(self) -> None:
        """Call it once the request counts as open, so that it is either refused or waited for."""
        if self.phase >= Phase.DRAINING:
            raise Unavailable(REFUSAL)

    def are_out_of_time(self) -> bool:
        return self.phase >= Phase.EXPIRED


class _CountedSender:
    def __init__(self, sender: Any, open_requests: set[object]) -> None:
        self._sender, self._open = sender, open_requests
        self._open.add(self)

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, response: Any, flags: int = 0) -> None:
        try:
            self._sender.send(response, flags)
        finally:
            # The only flag is FINAL.
            if flags:
                self._open.discard(self)
