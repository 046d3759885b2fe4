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
from upwell_server.triton.settings_file import read_settings

SETTINGS_FILE = "llm/1/model.json"


def packaged_repository() -> Path:
    """A wheel carries the repository inside this package; a checkout has it at the top."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "model_repository"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "model_repository"


@dataclass(frozen=True)
class LlmSettings:
    engine: EngineSettings
    chat: ChatSettings

    @classmethod
    def read(cls, repository: Path, engine: Mapping[str, Any], chat: Mapping[str, Any]) -> Self:
        """The repository's own settings, with the given ones on top."""
        return cls(
            replace(read_settings(repository), **engine), replace(read_chat_settings(repository), **chat)
        )


def write_repository(destination: Path, settings: LlmSettings) -> Path:
    shutil.copytree(packaged_repository(), destination, ignore=shutil.ignore_patterns("__pycache__"))
    for name, options in ((SETTINGS_FILE, settings.engine), (CHAT_SETTINGS_FILE, settings.chat)):
        path = destination / name
        if path.parent.is_dir():
            # A Redis URL may hold a password.
            path.touch()
            path.chmod(0o600)
            path.write_text(json.dumps(options.to_dict(), indent=2))
    return destination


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
