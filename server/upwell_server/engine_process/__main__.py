"""The engine process. Takes a listening socket's descriptor and path as arguments, and settings on stdin."""

import gc
import json
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from upwell_engine.errors import EngineError
from upwell_engine.runtime.status import EngineInfo
from upwell_engine.settings import EngineSettings
from upwell_server.engine_process import protocol
from upwell_server.engine_process.adapters import AdapterFile
from upwell_server.engine_process.channel import Channel
from upwell_server.engine_process.server import EngineServer

CLOSE_SECONDS = 5


def main(descriptor: int, address: Path) -> int:
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    starter, _ = listener.accept()
    loaded = threading.Event()
    threading.Thread(target=_leave_with_starter, args=(starter, loaded), daemon=True).start()
    began = time.monotonic()
    try:
        gc.disable()  # Collecting would take a tenth of the import's time, and find next to nothing.
        # Imported here so that a missing torch is reported like any other failure to load.
        from upwell_engine.loading import load_engine
        from upwell_server.engine_process.cores import CoreShare

        gc.freeze()
        gc.enable()
        given, adapters_file = json.load(sys.stdin)
        settings = EngineSettings.from_dict(given)
        adapters = None
        if adapters_file:
            adapters = AdapterFile(Path(adapters_file), _record_of(address), settings, _say)
        engine = load_engine(adapters.settings if adapters else settings)
        if adapters:
            adapters.begin(engine)
            threading.Thread(target=adapters.watch, name="adapters", daemon=True).start()
        cores = CoreShare(address.parent) if engine.info.device == "cpu" else None
    except Exception as error:
        if not isinstance(error, EngineError):
            traceback.print_exc()
            error = EngineError(f"the engine could not start: {type(error).__name__}: {error}")
        channel = Channel(starter, protocol.ToEngine)
        channel.post(protocol.Failed("", error.code, str(error)))
        channel.receive()
        return 1
    # Otherwise each full collection walks all of torch and transformers, and stalls every stream.
    gc.freeze()
    # Above what one step makes, nearly all of which is gone by the next.
    gc.set_threshold(20_000)
    loaded.set()
    load_seconds = time.monotonic() - began
    _announce(engine.info, load_seconds)

    def on_deserted() -> None:
        address.unlink(missing_ok=True)
        # A step that never returns must not keep the process alive.
        threading.Timer(CLOSE_SECONDS, _leave, [1]).start()

    EngineServer(engine, settings, load_seconds, cores, on_deserted).run(starter, listener)
    if adapters:
        adapters.close()
    engine.close()
    return 0


def _record_of(address: Path) -> Path:
    """Under `upwell serve` it outlasts a restart of Triton too, which changes the socket's folder."""
    folder = address.parent
    return Path(os.environ.get("UPWELL_RUN_DIRECTORY", folder), f"adapters-{folder.name}.json")


def _announce(info: EngineInfo, seconds: float) -> None:
    weights = info.quantization or info.dtype
    _say(
        f"loaded {info.model} in {seconds:.1f} s: {weights} on {info.device}, "
        f"{info.kernels} kernels, {info.path} path, context of {info.max_model_len} tokens, "
        f"steps of {info.max_num_batched_tokens}"
    )
    for warning in info.warnings:
        _say(warning)


def _say(line: str) -> None:
    # One write, because Triton and every model share this stream.
    sys.stderr.write(f"upwell: {line}\n")


def _leave_with_starter(starter: socket.socket, loaded: threading.Event) -> None:
    """A download or a load can take minutes, and must not outlive the server."""
    with suppress(OSError):
        starter.recv(1, socket.MSG_PEEK)
    if not loaded.is_set():
        _leave(1)


def _leave(status: int) -> NoReturn:
    """Exits without waiting for threads, or for torch to unload."""
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    try:
        _leave(main(int(sys.argv[1]), Path(sys.argv[2])))
    except BaseException as fatal:
        traceback.print_exc()
        _say(f"the engine failed: {type(fatal).__name__}: {fatal}")
    finally:
        _leave(1)
