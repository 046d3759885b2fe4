"""Runs a real redis-server on a free loopback port."""

import contextlib
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.serving import free_ports, wait_for


class RedisServer:
    """Its data and its port outlast `stop`."""

    def __init__(self, folder, password):
        (self.port,) = free_ports(1)
        credentials = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis://{credentials}127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, socket_timeout=30, retry=Retry(NoBackoff(), 0))
        self._log = Path(folder, "log")
        self._options = {
            "bind": "127.0.0.1",
            "port": self.port,
            "dir": folder,
            "logfile": self._log,
            "save": "",
            "appendonly": "yes",
            "appendfsync": "no",
            "requirepass": password or "",
        }
        self._process = None

    def start(self):
        program = shutil.which("redis-server")
        assert program, "these tests need redis-server: apt-get install redis-server"
        flags = [word for name, value in self._options.items() for word in (f"--{name}", str(value))]
        self._process = subprocess.Popen([program, *flags], stdin=subprocess.DEVNULL)
        wait_for(self._answers)

    def stop(self):
        self._process.terminate()
        self._process.wait(60)

    def restart(self):
        self.stop()
        self.start()

    @contextlib.contextmanager
    def stopped(self):
        """Connections are refused."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """Connections are accepted, and nothing is answered until the block ends."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self._process.poll() is None, f"redis-server exited:\n{self._log.read_text()}"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


@contextlib.contextmanager
def redis_server(password=None):
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder, password)
        server.start()
        try:
            yield server
        finally:
            server.client.close()
            server.stop()
