"""Finds one of this Triton server's engines, or starts it. Triton loads models in any order, so any may."""

import fcntl
import hashlib
import json
import os
import selectors
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from upwell_engine.errors import LoadError
from upwell_engine.settings import EngineSettings
from upwell_server.engine_process import protocol
from upwell_server.engine_process.channel import Channel
from upwell_server.engine_process.watchdog import kill_engine

RETRY_SECONDS = 10
"""For this long after a failed start, other models repeat its error and do not try again."""


class _Hung(LoadError):
    pass


def server_folder() -> Path:
    """A private folder for the models of this Triton server, whose process is each model's parent."""
    root = Path(tempfile.gettempdir(), f"upwell-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise LoadError(f"{root} must be a folder that only this user can open; remove it, or set TMPDIR")
    for other in root.iterdir():
        if other.name.isdigit() and not psutil.pid_exists(int(other.name)):
            shutil.rmtree(other, ignore_errors=True)
    folder = root / str(os.getppid())
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def attach(
    settings: EngineSettings, limit: float | None = None, adapters_file: Path | None = None
) -> tuple[Channel, protocol.Ready]:
    """Blocks until the engine with these settings is ready, or has loaded for `limit` s. Raises LoadError."""
    spelled = _spell(settings, adapters_file)
    with _meeting_place(spelled) as (folder, address):
        return _join(address, limit) or _start_once(folder, address, spelled, limit)


def attach_if_held(
    settings: EngineSettings, limit: float | None, adapters_file: Path | None
) -> tuple[Channel, protocol.Ready]:
    """Starts nothing. Raises LoadError unless another model holds that engine."""
    with _meeting_place(_spell(settings, adapters_file)) as (_, address):
        if attached := _join(address, limit):
            if attached[1].is_held:
                return attached
            attached[0].close()
    raise LoadError("no model holds the engine")


def _spell(settings: EngineSettings, adapters_file: Path | None) -> bytes:
    """What the engine's process is given, and known by."""
    return json.dumps([settings.to_dict(), adapters_file], sort_keys=True, default=str).encode()


@contextmanager
def _meeting_place(spelled: bytes) -> Iterator[tuple[Path, str]]:
    """The engine's folder, locked, and the address of its socket."""
    try:
        folder = server_folder() / hashlib.sha256(spelled).hexdigest()[:16]
        folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # A socket's path may hold 107 bytes, and TMPDIR alone can be longer.
            yield folder, f"/proc/self/fd/{descriptor}/socket"
        finally:
            os.close(descriptor)
    except OSError as error:
        raise LoadError(f"the engine could not start: {error}") from None


def _join(address: str, limit: float | None) -> tuple[Channel, protocol.Ready] | None:
    try:
        return _greet(_connect(address), limit)
    except (FileNotFoundError, ConnectionError):
        return None


def _start_once(
    folder: Path, address: str, settings: bytes, limit: float | None
) -> tuple[Channel, protocol.Ready]:
    failure = folder / "failure"
    with suppress(FileNotFoundError):
        if time.time() - failure.stat().st_mtime < RETRY_SECONDS:
            raise LoadError(failure.read_text(encoding="utf-8"))
    try:
        return _start(folder, address, settings, limit)
    except LoadError as error:
        failure.write_text(str(error), encoding="utf-8")
        raise


def _start(
    folder: Path, address: str, settings: bytes, limit: float | None
) -> tuple[Channel, protocol.Ready]:
    (folder / "socket").unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        # Connected before the engine exists, so that it notices if this process dies at any moment.
        connection = _connect(address)
        descriptor = listener.fileno()
        module = ["-P", "-m", "upwell_server.engine_process"]
        command = [_interpreter(), *module, str(descriptor), str(folder / "socket")]
        # In its own session, it outlasts a Ctrl-C and finishes the requests that Triton drains.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[descriptor], start_new_session=True
        )
    threading.Thread(target=process.communicate, args=[settings], name="reaper", daemon=True).start()
    try:
        if attached := _greet(connection, limit):
            return attached
    except _Hung:
        # Not waited for: one that is stuck in a driver may never end.
        kill_engine(process.pid)
        raise
    except LoadError:
        process.wait()
        raise
    status = process.wait()
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    hint = "; it may have run out of memory" if status == -9 else ""
    raise LoadError(f"the engine ({command[0]}) {ending} while loading{hint}")


def _connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _greet(connection: socket.socket, limit: float | None) -> tuple[Channel, protocol.Ready] | None:
    """None if the engine went away without a word."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        if not selector.select(limit):
            connection.close()
            raise _Hung(f"the engine was still loading after {limit:.0f} s (see --watchdog-timeout)")
    channel = Channel(connection, protocol.FromEngine)
    match channel.receive(1):
        case [protocol.Ready() as ready]:
            return channel, ready
        case [protocol.Failed(message=message)]:
            channel.close()
            raise LoadError(message)
    channel.close()
    return None


def _interpreter() -> str:
    """Inside Triton's stub, sys.executable may be unset, or another version's first python3 on PATH."""
    beside_packages = Path(sys.prefix, "bin", f"python{sys.version_info.major}.{sys.version_info.minor}")
    default = str(beside_packages) if beside_packages.exists() else sys.executable or "python3"
    return os.environ.get("UPWELL_PYTHON") or default
