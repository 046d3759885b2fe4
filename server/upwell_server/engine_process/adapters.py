"""Keeps an engine's adapters in step with its multi_lora.json, and with the files that it names."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upwell_engine.checkpoints.adapter_files import local_folder
from upwell_engine.errors import LoadError, as_engine_error
from upwell_engine.options import json_object
from upwell_engine.settings import EngineSettings, adapter_name, adapter_path

if TYPE_CHECKING:
    from upwell_engine.engine import Engine

LOOK_SECONDS = 0.5
RETRY_SECONDS = 60
"""For an adapter that failed, and has not changed since: the hub may be back, or another may have left."""


def read_adapters(path: Path) -> dict[str, str]:
    """Each name's folder or hub name. A file that is not there holds none."""
    try:
        data = path.read_bytes()
        listed = json_object("the file", data)
        for name, source in json.loads(data, object_pairs_hook=list):
            if adapter_path(f"the path of {name!r}", source) != listed[adapter_name("a name", name)]:
                raise ValueError(f"the name {name!r} is there twice")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise LoadError(f"{path}: {error}") from None
    return listed


class AdapterFile:
    """A mistake stops the first start. After that it is only logged, and what was served stays.

    `record` holds what is served, for the engine that follows a crash.
    """

    def __init__(
        self, path: Path, record: Path, settings: EngineSettings, say: Callable[[str], None]
    ) -> None:
        self._path, self._record, self._say = path, record, say
        self._fixed = dict(settings.lora_modules or {})
        if record.exists():
            self._served = read_adapters(record)
            # Should one of them now stop this start, the next goes without, and adds those that it can.
            self._keep({})
        else:
            self._served = self._fixed | read_adapters(path)
        self._tried = {name: _stamp(source) for name, source in self._served.items()}
        self._retry_at: dict[str, float] = {}
        self._said: dict[str | None, str] = {}
        self.settings = replace(settings, enable_lora=True, lora_modules=dict(self._served))
        """To load the engine with, so that it sets memory aside for them."""

    def begin(self, engine: "Engine") -> None:
        self._engine = engine
        self._keep(self._served)
        self._apply(self._look())

    def watch(self) -> None:
        """Never returns. It acts on what two looks agree on, so that it reads no half-written file."""
        earlier = None
        while True:
            time.sleep(LOOK_SECONDS)
            if (seen := self._look()) == earlier:
                self._apply(seen)
            earlier = seen

    def close(self) -> None:
        self._record.unlink(missing_ok=True)

    def _look(self) -> dict[str, Any] | str:
        """Each adapter's stamp, or what is wrong with the file."""
        try:
            return {
                name: _stamp(source) for name, source in (self._fixed | read_adapters(self._path)).items()
            }
        except LoadError as error:
            return str(error)

    def _apply(self, wanted: Mapping[str, Any] | str) -> None:
        if isinstance(wanted, str):
            return self._complain(None, f"{wanted}; the adapters stay as they were")
        self._said.pop(None, None)
        for name in self._tried.keys() - wanted.keys():
            for each in (self._tried, self._retry_at, self._said):
                each.pop(name, None)
            if self._served.pop(name, None):
                self._engine.unload_adapter(name)
                self._keep(self._served)
                self._say(f"removed the adapter {name}")
        for name, stamp in wanted.items():
            if stamp != self._tried.get(name) or time.monotonic() > self._retry_at.get(name, float("inf")):
                self._tried[name] = stamp
                self._load(name, stamp[0])

    def _load(self, name: str, source: str) -> None:
        try:
            self._engine.load_adapter(name, source)
        except Exception as raised:
            self._retry_at[name] = time.monotonic() + RETRY_SECONDS
            outcome = "its old weights stay" if name in self._served else "it is not served"
            return self._complain(name, f"{as_engine_error(raised)}; {outcome}")
        self._retry_at.pop(name, None)
        self._said.pop(name, None)
        self._served[name] = source
        self._keep(self._served)
        self._say(f"loaded the adapter {name} from {source}")

    def _complain(self, subject: str | None, line: str) -> None:
        if self._said.get(subject) != line:
            self._said[subject] = line
            self._say(line)

    def _keep(self, served: Mapping[str, str]) -> None:
        with suppress(OSError):  # A full disk must not end the watch.
            (draft := self._record.with_suffix(".new")).write_text(json.dumps(served))
            draft.replace(self._record)


def _stamp(source: str) -> tuple[Any, ...]:
    """Changes when a folder's adapter files do. A hub name stands for itself."""
    with suppress(OSError, ValueError):
        with os.scandir(local_folder(source)) as entries:
            files = {each.name: each.stat() for each in entries if each.name.startswith("adapter_")}
        return source, {name: (it.st_ino, it.st_size, it.st_ctime_ns) for name, it in files.items()}
    return (source,)
