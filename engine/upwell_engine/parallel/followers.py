"""Rank 0's hold on the other ranks: it starts them, sends them each step, and notices when one dies."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from numpy.typing import NDArray

from upwell_engine.errors import EngineError, LoadError
from upwell_engine.parallel import group
from upwell_engine.parallel.adapters import AdaptersOnAllRanks
from upwell_engine.settings import EngineSettings

# A collective can fail a moment before the exit that caused it is seen.
SECONDS_TO_SEE_AN_EXIT = 5
SECONDS_TO_UNBLOCK = 15


class Followers:
    def __init__(self, settings: EngineSettings) -> None:
        if torch.distributed.is_initialized():
            raise LoadError("tensor parallel needs torch.distributed, which this process is using already")
        self._settings = settings
        self._store = group.open_rendezvous(settings.tensor_parallel_size)
        self._death = ""
        self._died, self._closed = threading.Event(), False
        self._in_use, self._closing = threading.Lock(), threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Any] = []
        self._adapter_pipes: list[Any] = []
        self._steps_sent = 0
        for rank in range(1, settings.tensor_parallel_size):
            self._start(rank)

    def _start(self, rank: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        our_adapters, their_adapters = multiprocessing.Pipe()
        errors, reporter = os.pipe()
        descriptors = [theirs.fileno(), their_adapters.fileno(), reporter]
        arguments = [rank, self._store.port, *descriptors]
        with theirs, their_adapters:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "upwell_engine.runtime.worker", *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                # Out of the reach of Ctrl-C. It ends when its pipe closes.
                start_new_session=True,
            )
        os.close(reporter)
        self._processes.append(process)
        self._pipes.append(ours)
        self._adapter_pipes.append(our_adapters)
        threading.Thread(target=self._watch, args=(rank, process, errors), daemon=True).start()

    def join(self, device: torch.device) -> group.Group:
        settings = self._settings
        for pipe in self._pipes:
            pipe.send_bytes(json.dumps(settings.to_dict()).encode())
        # Unlike the rendezvous, this wait ends if the rank does.
        for pipe in self._pipes:
            pipe.recv_bytes()
        return group.join(self._store, 0, settings.tensor_parallel_size, device, settings.deterministic)

    def send(self, packet: NDArray[Any]) -> None:
        for pipe in self._pipes:
            pipe.send_bytes(packet)
        self._steps_sent += 1

    def sharing(self, sites: Any) -> AdaptersOnAllRanks:
        """Takes rank 0's `AdapterSites`."""
        return AdaptersOnAllRanks(sites, self._adapter_pipes, lambda: self._steps_sent)

    @contextmanager
    def needed(self, kind: type[EngineError] = EngineError) -> Iterator[None]:
        """For work that takes every rank. If one dies it raises `kind`, whatever the work gave."""
        self.raise_if_dead(kind)
        with self._in_use:
            try:
                yield
            except BaseException as error:
                could_be_a_death = isinstance(error, Exception) and not isinstance(error, EngineError)
                if not (could_be_a_death and self._died.wait(SECONDS_TO_SEE_AN_EXIT)):
                    # The others are left in the middle of a collective, so no later step could be trusted.
                    self._fail(f"tensor parallel rank 0 was interrupted by {type(error).__name__}")
                    raise
        self.raise_if_dead(kind)

    def raise_if_dead(self, kind: type[EngineError] = EngineError) -> None:
        if self._died.is_set():
            raise kind(self._death)

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
            for process in self._processes:
                process.kill()
                process.wait()
            # On a thread, because NCCL does not return while a graph that uses it exists.
            leaving = threading.Thread(target=group.leave, daemon=True)
            with suppress(RuntimeError):  # No thread can start while Python exits.
                leaving.start()
                leaving.join(SECONDS_TO_SEE_AN_EXIT)

    def _fail(self, death: str) -> None:
        self._death = death
        self._died.set()
        self.close()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]", errors: int) -> None:
        with open(errors, "rb") as reports:
            reason = reports.read().decode(errors="replace")
        status = process.wait()
        if self._closed or self._died.is_set():
            return
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._fail(f"tensor parallel rank {rank} " + (f"failed: {reason}" if reason else ending))
        if not self._in_use.acquire(timeout=SECONDS_TO_UNBLOCK):
            # Nothing can interrupt a thread that waits for a GPU, and to hang would be worse.
            print(f"upwell: {self._death}, and rank 0 is stuck waiting for it", file=sys.stderr, flush=True)
            os._exit(1)
        self._in_use.release()
