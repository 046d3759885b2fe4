"""Fixtures for every test. Imports stay inside them, so that tests/gpu runs with only torch installed."""

import pytest


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random two-layer Llama with a byte tokenizer and a chat template."""
    from tests.support.checkpoints import write_tiny_checkpoint

    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
