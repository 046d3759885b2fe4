"""What `/metrics` shows. The engine's own figures are on Triton's metrics port."""

from prometheus_client import Counter, Gauge, Histogram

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
