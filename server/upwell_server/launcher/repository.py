"""The model repositories of one run: a copy of Upwell's own, and links to the user's."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from upwell_engine.settings import EngineSettings
from upwell_server.chat.settings import CHAT_SETTINGS_FILE, ChatSettings, read_chat_settings
from upwell_server.launcher.errors import LaunchError
from upwell_server.triton.packaged import named_llm_config, packaged_repository
from upwell_server.triton.settings_file import ADAPTERS_NAME, GUEST_KEY, SETTINGS_NAME, read_settings

SETTINGS_FILE = "llm/1/model.json"


@dataclass(frozen=True)
class LlmSettings:
    engine: EngineSettings
    chat: ChatSettings
    triton_name: str = "llm"
    adapters_file: Path | None = None
    """The operator's own multi_lora.json."""

    @property
    def name(self) -> str:
        return self.engine.served_model_name or self.engine.model

    @property
    def has_adapters(self) -> bool:
        return bool(self.adapters_file or self.engine.enable_lora or self.engine.lora_modules)

    @classmethod
    def read(cls, repository: Path, engine: Mapping[str, Any], chat: Mapping[str, Any]) -> Self:
        """The repository's own settings, with the given ones on top."""
        return cls(
            replace(read_settings(repository), **engine), replace(read_chat_settings(repository), **chat)
        )


def write_repository(destination: Path, *llms: LlmSettings) -> Path:
    """With several, each has a named model that holds its engine. `llm` and the rest follow the first."""
    _copy(packaged_repository(), destination)
    _write(destination / CHAT_SETTINGS_FILE, llms[0].chat.to_dict())
    for llm in llms:
        if llm.triton_name != "llm":
            _add_named_models(destination, llm.triton_name)
        _write_engine(destination / llm.triton_name / "1", llm)
    if llms[0].triton_name != "llm":
        _write(destination / SETTINGS_FILE, {GUEST_KEY: llms[0].triton_name})
    return destination


def _add_named_models(repository: Path, name: str) -> None:
    unary = repository / f"{name}_unary"
    for source, folder in (("llm", repository / name), ("llm_unary", unary)):
        if folder.exists():
            raise LaunchError(f"two Triton models would be called {folder.name}; name yours, as NAME=MODEL")
        _copy(packaged_repository() / source, folder)
    (repository / name / "config.pbtxt").write_text(str(named_llm_config()))
    _write(unary / "1" / SETTINGS_NAME, {GUEST_KEY: name})


def _write_engine(folder: Path, llm: LlmSettings) -> None:
    """Adapters go in a file of their own, where the operator can change them."""
    settings = llm.engine.to_dict()
    if llm.adapters_file:
        (folder / ADAPTERS_NAME).symlink_to(llm.adapters_file.absolute())
    elif llm.has_adapters:
        _write(folder / ADAPTERS_NAME, settings.pop("lora_modules", {}))
    _write(folder / SETTINGS_NAME, settings | ({"enable_lora": True} if llm.has_adapters else {}))


def _copy(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"))


def _write(path: Path, values: Mapping[str, Any]) -> None:
    if path.parent.is_dir():
        # A Redis URL may hold a password.
        path.touch()
        path.chmod(0o600)
        path.write_text(json.dumps(values, indent=2) + "\n")


def models_in(repository: Path) -> list[str]:
    return sorted(path.name for path in repository.iterdir() if path.is_dir() and path.name[0] != ".")


def require_distinct_models(repositories: Sequence[Path]) -> None:
    home_of: dict[str, Path] = {}
    for repository in repositories:
        if not repository.is_dir():
            raise LaunchError(f"the model repository {repository} is not a folder")
        if (repository / "config.pbtxt").exists():
            raise LaunchError(f"{repository} is one model; give --model-repository the folder that holds it")
        for name in models_in(repository):
            if name in home_of:
                raise LaunchError(f"a model named {name} is in both {home_of[name]} and {repository}")
            home_of[name] = repository


def link_repositories(directory: Path, repositories: Sequence[Path]) -> list[Path]:
    """Plain names for the user's folders: the Python backend puts a model's path in a shell line unquoted."""
    links = [directory / f"repository-{number}" for number in range(1, len(repositories) + 1)]
    for link, repository in zip(links, repositories, strict=True):
        link.symlink_to(repository.absolute())
    return links
