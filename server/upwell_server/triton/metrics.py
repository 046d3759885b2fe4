"""Publishes the engine's reports on Triton's metrics port.

When two models hold the same series and one unloads, Triton frees it under the other. So one model
at a time publishes an LLM's series: its engine picks it, and a lock covers the moments with two engines.
"""

import fcntl
import hashlib
import os
import queue
import threading
import traceback
from typing import Any

import triton_python_backend_utils as pb_utils

from upwell_server.engine_process.protocol import Report
from upwell_server.engine_process.rendezvous import server_folder

SUCCESS = "success"
OUTCOMES = {
    "CANCELLED": "cancelled",
    "INVALID_ARG": "invalid",
    "CONTEXT_LENGTH_EXCEEDED": "invalid",
    "NOT_FOUND": "unavailable",
    "UNAVAILABLE": "unavailable",
    "OVERLOADED": "unavailable",
    "CONVERSATION_FULL": "unavailable",
    "DEADLINE_EXCEEDED": "timeout",
    "INTERNAL": "error",
}
# Each of these three maps a field of Stats or Timing to a name and a description.
COUNTERS = {
    "prompt_tokens": ("llm_prompt_tokens_total", "Prompt tokens taken in"),
    "generated_tokens": ("llm_tokens_generated_total", "Tokens generated"),
    "prefix_cache_hit_tokens": (
        "llm_prefix_cache_hit_tokens_total",
        "Prompt tokens found in the prefix cache",
    ),
    "preemptions": ("llm_preemptions_total", "Times that a request gave up its KV blocks to make room"),
    "drafted_tokens": ("llm_draft_tokens_total", "Tokens proposed by speculative decoding"),
    "accepted_draft_tokens": ("llm_draft_tokens_accepted_total", "Proposed tokens that were right"),
}
GAUGES = {
    "active_requests": ("llm_active_requests", "Requests in the batch"),
    "waiting_requests": ("llm_waiting_requests", "Requests in the queue"),
    "kv_blocks_used": ("llm_kv_blocks_used", "KV blocks held by live requests"),
    "kv_blocks_total": ("llm_kv_blocks_total", "KV blocks in the pool"),
}
HISTOGRAMS = {
    "latency": ("llm_request_latency_seconds", "From a request's arrival to its last response"),
    "first_token": ("llm_time_to_first_token_seconds", "From a request's arrival to its first token"),
    "per_token": ("llm_time_per_output_token_seconds", "A request's mean time between tokens"),
}
BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)]


class Metrics:
    """Each update is a round trip to Triton, so they run on a thread of their own."""

    def __init__(self, llm: str) -> None:
        lock = server_folder() / f"metrics-{hashlib.sha256(llm.encode()).hexdigest()[:16]}"
        self._lock = os.open(lock, os.O_RDONLY | os.O_CREAT, 0o600)
        self._reports: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self._closed = False
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, ...], Any] = {}
        self._published: dict[Any, float] = {}
        self._model_name = ""
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def publish(self, report: Report | None) -> None:
        """None withdraws the series, since another model may publish for the next engine."""
        self._reports.put(report)

    def close(self) -> None:
        self._closed = True
        self._reports.put(None)
        self._thread.join()
        os.close(self._lock)

    def _run(self) -> None:
        blocked = None
        while not self._closed:
            try:
                report = self._reports.get(timeout=0.5 if blocked else None)
            except queue.Empty:
                report = blocked
            blocked = None
            try:
                if report is None:
                    self._withdraw()
                else:
                    fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._update(report)
            except BlockingIOError:
                blocked = report
            except pb_utils.TritonModelException:
                # With --allow-metrics=false, not even the first family can be made.
                if self._families:
                    traceback.print_exc()
        self._withdraw()

    def _withdraw(self) -> None:
        self._published.clear()
        self._series.clear()
        self._families.clear()
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _update(self, report: Report) -> None:
        self._model_name = report.model_name
        kinds = pb_utils.MetricFamily
        for field, named in HISTOGRAMS.items():
            series = self._get(kinds.HISTOGRAM, *named)
            for timing in report.timings:
                if (seconds := getattr(timing, field)) is not None:
                    series.observe(seconds)
        for outcome in (SUCCESS, *OUTCOMES.values()):
            series = self._get(kinds.COUNTER, "llm_requests_total", "Requests that ended", outcome=outcome)
            self._move(series, report.outcomes.get(outcome, 0))
        for part in report.fallbacks:
            description = "1 for each fast part that failed its self-check and runs on the reference path"
            self._move(self._get(kinds.GAUGE, "llm_kernel_fallback", description, part=part), 1)
        for kind, table in ((kinds.COUNTER, COUNTERS), (kinds.GAUGE, GAUGES)):
            for field, named in table.items():
                self._move(self._get(kind, *named), getattr(report.stats, field))

    def _move(self, series: Any, value: float) -> None:
        if series not in self._published:
            # Not zero if the previous publisher was killed, and left its series behind.
            self._published[series] = series.value()
        previous, self._published[series] = self._published[series], value
        if value != previous:
            series.increment(value - previous)

    def _get(self, kind: Any, name: str, description: str, **labels: str) -> Any:
        key = (name, *labels.values())
        if key not in self._series:
            if name not in self._families:
                self._families[name] = pb_utils.MetricFamily(name, description, kind)
            buckets = BUCKETS if name in dict(HISTOGRAMS.values()) else None
            self._series[key] = self._families[name].Metric(
                {"model_name": self._model_name} | labels, buckets
            )
        return self._series[key]
