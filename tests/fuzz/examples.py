"""How many examples each property gets, and how they are drawn."""

import os
from unittest import mock

from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis.internal.conjecture import providers

SCALE = int(os.environ.get("UPWELL_FUZZ_SCALE", "1"))


def for_each(strategy, count, check):
    """The results of `check`, on the same examples in every run."""
    results = []

    # Shrinking would repeat a hang hundreds of times, on a server that the first failure may have harmed.
    @settings(
        max_examples=count * SCALE,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def run(example):
        note(repr(example)[:3000])
        results.append(check(example))

    # Hypothesis also draws constants from every loaded module, so any edit would change the examples.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        providers.CONSTANTS_CACHE.cache.clear()
        run()
    return results
