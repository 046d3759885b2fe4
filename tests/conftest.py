"""Fixtures for every test. Imports stay inside them, so that tests/gpu runs with only torch installed."""

import pytest


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random two-layer Llama with a byte tokenizer and a chat template."""
    from tests.support.checkpoints import write_tiny_checkpoint

    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_server(tiny_llama):
    """`upwell serve` on `tiny_llama` with default settings. Shared: leave it idle, with its models loaded."""
    from tests.support.serving import serve

    with serve(tiny_llama, gateway=True) as server:
        yield server


@pytest.fixture(scope="session")
def smollm_server():
    """`upwell serve` on SmolLM2-135M-Instruct with default settings, shared in the same way."""
    from tests.support.checkpoints import SMOLLM
    from tests.support.serving import serve

    with serve(SMOLLM, gateway=True) as server:
        yield server
