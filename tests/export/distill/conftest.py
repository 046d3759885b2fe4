import contextlib
import signal

import pytest

from upwell_export.distill.recipe import Recipe


@pytest.fixture
def interrupted(monkeypatch):
    """Presses Ctrl-C during the given step, counted from 1, of the training inside the block."""

    @contextlib.contextmanager
    def during(step):
        rate, calls = Recipe.rate, []

        def counting(*arguments):
            calls.append(arguments)
            if len(calls) == step:
                signal.raise_signal(signal.SIGINT)
            return rate(*arguments)

        # A test run in the background of a shell starts with SIGINT ignored.
        former = signal.signal(signal.SIGINT, signal.default_int_handler)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Recipe, "rate", counting)
            yield
        assert signal.signal(signal.SIGINT, former) is signal.default_int_handler

    return during
