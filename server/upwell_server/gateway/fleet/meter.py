"""Measures how one variant did with one request, for the metrics and for its canary."""

import time

from upwell_client import InvalidArgument
from upwell_client.errors import ConversationFull, Overloaded
from upwell_server.gateway import metrics
from upwell_server.gateway.canary.rollout import Rollout


class Meter:
    def __init__(self, variant: str, is_stream: bool, rollout: Rollout) -> None:
        self.variant, self._is_stream, self._rollout = variant, is_stream, rollout
        self.was_cached = False
        self._waited = self._first_token = 0.0
        self._since: float | None = time.perf_counter()

    def pause(self) -> None:
        """A chunk has come. The time that the client takes to read it is not the variant's."""
        if self._since is not None:
            self._waited += time.perf_counter() - self._since
            self._since = None
        if self._is_stream and not self._first_token:
            self._first_token = self._waited

    def resume(self) -> None:
        self._since = time.perf_counter()

    def end(self, error: BaseException | None) -> None:
        self.pause()
        outcome = outcome_of(error) if error else "cached" if self.was_cached else "ok"
        metrics.VARIANT_REQUESTS.labels(self.variant, outcome).inc()
        if outcome == "ok":
            metrics.VARIANT_REQUEST_SECONDS.labels(self.variant).observe(self._waited)
            if self._is_stream:
                metrics.VARIANT_FIRST_TOKEN_SECONDS.labels(self.variant).observe(self._first_token)
        if outcome in ("error", "full"):
            self._rollout.observe_failure(self.variant)
        elif outcome in ("ok", "cancelled"):
            self._rollout.observe_wait(self.variant, self._waited, self._first_token, outcome == "ok")


def outcome_of(error: BaseException) -> metrics.Outcome:
    if not isinstance(error, Exception):
        return "cancelled"
    if isinstance(error, InvalidArgument | ConversationFull):
        return "invalid"
    return "full" if isinstance(error, Overloaded) else "error"
