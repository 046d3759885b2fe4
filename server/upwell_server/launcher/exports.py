"""Exports each embedder, reranker and classifier once, into a cache.

An export appears there whole, by a rename. One lock lets one run at a time make it, and another keeps it
from being removed while a server uses it.
"""

import fcntl
import hashlib
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub.constants

from upwell_server.artifacts.manifest import FORMAT_VERSION
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.supervisor import Supervisor
from upwell_server.launcher.triton_log import show
from upwell_server.triton.packaged import SERVED_NAME

FAILURE = "upwell export: "


@dataclass(frozen=True)
class Export:
    name: str
    source: str
    triton_name: str

    def install(self, supervisor: Supervisor, repository: Path) -> None:
        """Adds its Triton models to the run's repository. Their weights stay in the cache."""
        try:
            folder = self._obtain(supervisor)
        except OSError as error:
            raise LaunchError(
                f"cannot keep the export of {self.source} in {self._home}: {error.strerror}; "
                "$HF_ASSETS_CACHE moves that cache"
            ) from None
        for model in folder.glob("[!.]*/"):
            if (copy := repository / model.name).exists():
                raise LaunchError(f"Triton has another model called {model.name}; give {self.source} a name")
            shutil.copytree(model, copy, copy_function=os.symlink)
            config = (model / "config.pbtxt").read_text(encoding="utf-8")
            if "ensemble_scheduling" in config:
                value = json.dumps(self.name, ensure_ascii=False)
                config += f'\nparameters {{ key: "{SERVED_NAME}" value {{ string_value: {value} }} }}\n'
            (copy / "config.pbtxt").unlink()
            (copy / "config.pbtxt").write_text(config, encoding="utf-8")

    @property
    def _folder(self) -> Path | None:
        return folder.resolve() if (folder := Path(self.source).expanduser()).is_dir() else None

    @property
    def _home(self) -> Path:
        name = f"{self.triton_name}-{_digest(str(self._folder or self.source))}"
        return Path(huggingface_hub.constants.HF_ASSETS_CACHE, "upwell", "exports", name).absolute()

    def _revision(self) -> str:
        """Of a hub model, the commit in the hub's cache. So a restart needs no network, as an LLM's does."""
        if folder := self._folder:
            files = [path for path in sorted(folder.rglob("*")) if _counts(path.relative_to(folder))]
            stats = {str(path): path.stat() for path in files if path.is_file()}
            state: object = [(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]
        else:
            config = huggingface_hub.try_to_load_from_cache(self.source, "config.json")
            state = Path(config).parent.name if isinstance(config, str) else None
        return _digest([importlib.metadata.version("upwell"), FORMAT_VERSION, state])

    def _obtain(self, supervisor: Supervisor) -> Path:
        self._home.mkdir(parents=True, exist_ok=True)
        turn = os.open(self._home, os.O_RDONLY)
        try:
            if not _try_lock(turn):
                show(f"upwell: waiting for another run's export of {self.source}")
                supervisor.wait_until(lambda: _try_lock(turn))
            if not (folder := self._home / self._revision()).is_dir():
                folder = self._export(supervisor, folder)
            # Held until this process ends, since a restarted Triton reads the files again.
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
            self._sweep()
            return folder
        finally:
            os.close(turn)

    def _export(self, supervisor: Supervisor, folder: Path) -> Path:
        show(f"upwell: exporting {self.source}, once, to {self._home}")
        with tempfile.TemporaryDirectory(
            prefix="partial-", dir=self._home, ignore_cleanup_errors=True
        ) as work:
            written = Path(work, "repository")
            flags = [f"--name={self.triton_name}", f"--repository={written}", "--"]
            command = [sys.executable, "-P", "-m", "upwell_server", "export", *flags]
            lines: list[str] = []
            step = supervisor.start(
                "the export", [*command, str(self._folder or self.source)], {}, lines.append
            )
            supervisor.wait_until(step.has_ended)
            step.reader.join()
            if step.process.returncode:
                causes = [line.removeprefix(FAILURE) for line in lines if line.startswith(FAILURE)]
                cause = causes[0] if causes else ": ".join([step.ending(), *lines[-1:]])
                raise LaunchError(f"cannot export {self.source}: {cause}")
            for path in filter(Path.is_file, written.rglob("*")):
                with open(path, "rb") as file:
                    os.fsync(file)
            # The exporter may have fetched a later commit. A folder that changed meanwhile is done again.
            folder = folder if self._folder else self._home / self._revision()
            return folder if folder.is_dir() else written.rename(folder)

    def _sweep(self) -> None:
        """Removes what interrupted runs left, and the earlier exports that no server uses."""
        for folder in self._home.glob("*/"):
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    if _try_lock(descriptor):
                        # Renamed first, so that half of it is never taken for an export.
                        shutil.rmtree(folder.rename(self._home / f"removed-{_digest(folder.name)}"))
                finally:
                    os.close(descriptor)


def _counts(path: Path) -> bool:
    return not any(part.startswith(".") for part in path.parts)


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
