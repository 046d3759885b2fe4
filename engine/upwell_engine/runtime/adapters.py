"""The adapters that an engine holds: their names, their slots, and who still needs each."""

import reprlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from upwell_engine.checkpoints.adapter_files import fetch_adapter
from upwell_engine.checkpoints.adapters import AdapterWeights
from upwell_engine.errors import EngineError, InvalidArgument, LoadError
from upwell_engine.kernels.adapters import SLOTS, Lora


class Store(Protocol):
    """`AdapterSites`, of one rank or of them all."""

    def install(self, slot: int, loras: Mapping[str, Lora], room: float) -> int: ...
    def remove(self, slot: int) -> None: ...


@dataclass(eq=False)
class Adapter:
    digest: str
    slot: int
    nbytes: int
    holders: int = 0
    """Its names and its open requests. It leaves memory with the last."""


@dataclass(frozen=True)
class AdapterLoader:
    read: Callable[[Path], AdapterWeights]
    store: Store
    memory: float


@contextmanager
def naming(adapter: str) -> Iterator[None]:
    try:
        yield
    except (EngineError, OSError, torch.OutOfMemoryError) as error:
        raise LoadError(f"cannot load the adapter {adapter}: {error}") from None


class Adapters:
    """Safe on any thread. The name None is for requests that name none."""

    def __init__(self, loader: AdapterLoader | None = None) -> None:
        self._loader = loader
        self._by_name: dict[str | None, Adapter] = {}
        self._by_digest: dict[str, Adapter] = {}
        # Requests and steps wait only for the second.
        self._one_load_at_a_time, self._lock = threading.Lock(), threading.RLock()

    def digests(self) -> dict[str, str]:
        with self._lock:
            return {name: each.digest for name, each in self._by_name.items() if name is not None}

    def load(self, name: str | None, path: str) -> str:
        """Adds or replaces, and returns the digest. If it fails, nothing has changed."""
        with naming(name or path):
            if self._loader is None:
                raise LoadError("on a GPU, the engine must start with enable_lora to keep room for adapters")
            folder = fetch_adapter(path)
            with self._one_load_at_a_time:
                adapter = self._hold(self._loader, self._loader.read(folder))
        with self._lock:
            replaced, self._by_name[name] = self._by_name.get(name), adapter
            self.release(replaced)
        return adapter.digest

    def unload(self, name: str) -> None:
        with self._lock:
            self.require(name)
            self.release(self._by_name.pop(name))

    def require(self, name: str | None) -> None:
        if name is not None and name not in self._by_name:
            names = sorted(self.digests())
            known = f"the loaded ones are {', '.join(names[:20])}" if names else "none is loaded"
            raise InvalidArgument(f"there is no adapter named {reprlib.repr(name)}; {known}", "lora_name")

    def take(self, name: str | None) -> Adapter | None:
        """The weights that have this name now. They stay until `release`."""
        with self._lock:
            self.require(name)
            if adapter := self._by_name.get(name):
                adapter.holders += 1
            return adapter

    def release(self, adapter: Adapter | None) -> None:
        if adapter is None or self._loader is None:
            return
        with self._lock:
            adapter.holders -= 1
            if adapter.holders == 0:
                self._loader.store.remove(self._by_digest.pop(adapter.digest).slot)

    def _hold(self, loader: AdapterLoader, weights: AdapterWeights) -> Adapter:
        with self._lock:
            if same := self._by_digest.get(weights.digest):
                same.holders += 1
                return same
            free = set(range(SLOTS)).difference(each.slot for each in self._by_digest.values())
            room = loader.memory - sum(each.nbytes for each in self._by_digest.values())
        if not free:
            raise LoadError(f"an engine holds at most {SLOTS} adapters; remove one")
        adapter = Adapter(weights.digest, min(free), loader.store.install(min(free), weights.loras, room), 1)
        with self._lock:
            self._by_digest[adapter.digest] = adapter
        return adapter
