"""Fixtures for every test. Imports stay inside them, so that tests/gpu runs with only torch installed."""

import gc
import os
import signal
import subprocess
import sys

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # Threads that spin while they wait would take the other worker's core. Tests of threads ask for more.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Otherwise each full garbage collection walks all of torch and transformers.
    gc.freeze()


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


@pytest.fixture
def upwell_here(monkeypatch, capfd):
    """Runs `upwell ARGUMENTS` in this process, which saves importing torch again. Like `subprocess.run`."""
    from upwell_server.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["upwell", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        code, (out, err) = ended.value.code or 0, capfd.readouterr()
        if isinstance(code, str):
            code, err = 1, f"{err}{code}\n"
        return subprocess.CompletedProcess(sys.argv, code, out, err)

    # Commands take these over for good.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
