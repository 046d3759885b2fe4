import os
import subprocess

import pytest

from tests.model_repository.wire import wait_until_idle
from tests.server.faults.support import CONTEXT, MAX_ANSWER_TOKENS, WATCHDOG_SECONDS
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.serving import UPWELL, serve

# Python runs a signal's handler on the main thread, which is the one that steps the engine.
SITECUSTOMIZE = f"""
import signal, sys, time

if "upwell_server.engine_process" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, lambda *_: time.sleep({WATCHDOG_SECONDS * 0.6}))
    signal.signal(signal.SIGUSR2, lambda *_: time.sleep(3600))
"""


@pytest.fixture(scope="session")
def endless_llama(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("endless"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def with_shm():
    """Makes the prefix that gives a command a /dev/shm of its own. None where that is not permitted."""

    def prefix(size):
        script = f'mount -t tmpfs -o size={size} shm /dev/shm && exec "$@"'
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]

    try:
        subprocess.run([*prefix("1m"), "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return prefix


@pytest.fixture(scope="session")
def tried_server(endless_llama, with_shm, tmp_path_factory):
    """Has room for 4 running and 4 waiting requests, and Docker's 64 MB of shared memory if it can.

    SIGUSR1 makes one step of its engine slow, and SIGUSR2 makes one never return.
    """
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    flags = [
        "--max-num-seqs=4",
        "--max-queue-size=4",
        f"--num-kv-blocks={CONTEXT // 16}",
        f"--max-answer-tokens={MAX_ANSWER_TOKENS}",
        f"--watchdog-timeout={WATCHDOG_SECONDS}",
    ]
    command = [*(with_shm("64m") if with_shm else []), *UPWELL]
    with serve(endless_llama, *flags, gateway=True, env={"PYTHONPATH": path}, command=command) as server:
        yield server


@pytest.fixture
def server(tried_server):
    wait_until_idle(tried_server)
    yield tried_server
    wait_until_idle(tried_server)
