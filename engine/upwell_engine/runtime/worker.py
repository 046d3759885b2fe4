"""A rank other than 0. Arguments: the rank, the rendezvous's port, and descriptors for three pipes."""

import json
import os
import queue
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np

from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import EngineError
from upwell_engine.parallel import group
from upwell_engine.parallel.adapters import AdapterFollower
from upwell_engine.runtime.devices import device_of, find_gpu, using
from upwell_engine.runtime.loader import ModelLoader
from upwell_engine.settings import EngineSettings


def follow(rank: int, port: int, leader: Connection, adapters: Connection) -> None:
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(leader, messages), daemon=True).start()
    settings = EngineSettings.from_dict(json.loads(messages.get()))
    source, size = Source.of(settings), settings.tensor_parallel_size
    gpu = find_gpu(settings, rank)
    device = device_of(gpu)
    with using(device):
        store = group.reach_rendezvous(port, size)
        leader.send_bytes(b"ready")
        ranks = group.join(store, rank, size, device, settings.deterministic)
        loaded = ModelLoader(settings, [source], gpu, ranks)
        follower = AdapterFollower(loaded.adapters, adapters)
        while True:
            loaded.models[0].runner.follow(np.frombuffer(messages.get(), np.int32))
            follower.count_step()


def _receive(leader: Connection, messages: "queue.SimpleQueue[bytes]") -> None:
    """Ends the process when rank 0 goes, even in the middle of a load or a collective."""
    with suppress(EOFError, OSError):
        while True:
            messages.put(leader.recv_bytes())
    os._exit(0)


if __name__ == "__main__":
    rank, port, steps, adapters, errors = map(int, sys.argv[1:])
    try:
        follow(rank, port, Connection(steps), Connection(adapters))
    except EngineError as error:
        os.write(errors, str(error).encode())
    except Exception as error:
        traceback.print_exc()
        os.write(errors, f"{type(error).__name__}: {error}".encode())
    finally:
        os._exit(1)
