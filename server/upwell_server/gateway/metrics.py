"""What `/metrics` shows. The engine's own figures are on Triton's metrics port."""

from collections.abc import Callable
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram

Outcome = Literal["ok", "error", "full", "invalid", "cancelled", "cached"]
Rating = Literal["up", "down"]

_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]

REQUESTS = Counter(
    "gateway_requests", "Requests that ended. Status 499 is a client that left", ["route", "status"]
)
OPEN_REQUESTS = Gauge("gateway_open_requests", "Requests in progress")
REQUEST_SECONDS = Histogram(
    "gateway_request_seconds", "From a request's arrival to its end", ["route"], buckets=_BUCKETS
)
CACHE_HITS = Counter("gateway_cache_hits", "Repeatable requests that the cache answered")
CACHE_MISSES = Counter("gateway_cache_misses", "Repeatable requests that the cache did not answer")
CACHE_ERRORS = Counter("gateway_cache_errors", "Times that the cache's Redis was not usable")

VARIANT_REQUESTS = Counter(
    "gateway_variant_requests", "Generations that a variant was given", ["variant", "outcome"]
)
VARIANT_RETRIES = Counter(
    "gateway_variant_retries", "Generations sent elsewhere after a variant's server failed them", ["variant"]
)
VARIANT_FIRST_TOKEN_SECONDS = Histogram(
    "gateway_variant_first_token_seconds",
    "The wait for a stream's first token",
    ["variant"],
    buckets=_BUCKETS,
)
VARIANT_REQUEST_SECONDS = Histogram(
    "gateway_variant_request_seconds", "The wait for all of an answer", ["variant"], buckets=_BUCKETS
)
VARIANT_REPLICAS = Gauge("gateway_variant_replicas", "Servers, by their latest check", ["variant", "state"])
VARIANT_IN_SERVICE = Gauge("gateway_variant_in_service", "1 if it is given traffic", ["variant"])
FEEDBACK = Counter("gateway_feedback", "Ratings of a variant's answers", ["variant", "rating"])
CANARY_SHARE = Gauge("gateway_canary_share", "A running canary's share of the traffic, to 1", ["variant"])
CANARY_STATE = Gauge("gateway_canary_state", "1 for the latest canary's state", ["variant", "state"])


def add_variant(
    name: str, replicas: int, count_ready: Callable[[], int], has_traffic: Callable[[], bool]
) -> None:
    """Its series start at 0, or Prometheus would miss their first increase."""
    for outcome in get_args(Outcome):
        VARIANT_REQUESTS.labels(name, outcome)
    for rating in get_args(Rating):
        FEEDBACK.labels(name, rating)
    for metric in (VARIANT_RETRIES, VARIANT_FIRST_TOKEN_SECONDS, VARIANT_REQUEST_SECONDS):
        metric.labels(name)
    VARIANT_IN_SERVICE.labels(name).set_function(has_traffic)
    VARIANT_REPLICAS.labels(name, "ready").set_function(count_ready)
    VARIANT_REPLICAS.labels(name, "down").set_function(lambda: replicas - count_ready())
