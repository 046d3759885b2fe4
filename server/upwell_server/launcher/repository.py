"""The model repositories of one run: a copy of Upwell's own, and links to the user's."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from upwell_engine.errors import InvalidArgument
from upwell_engine.settings import EngineSettings
from upwell_server.launcher.errors import LaunchError

SETTINGS_FILE = "llm/1/model.json"


def packaged_repository() -> Path:
    """A wheel carries the repository inside this package; a checkout has it at the top."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "model_repository"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "model_repository"


def read_settings(repository: Path, overrides: Mapping[str, Any]) -> EngineSettings:
    """The repository's model.json, with `overrides` on top."""
    path = repository / SETTINGS_FILE
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict):
            raise InvalidArgument("it must hold a JSON object")
        EngineSettings.from_dict(stored)
    except (OSError, ValueError, RecursionError) as error:
        raise LaunchError(f"cannot use {path}: {error}") from None
    return EngineSettings.from_dict({**stored, **overrides})


def write_repository(destination: Path, settings: EngineSettings) -> Path:
    shutil.copytree(packaged_repository(), destination, ignore=shutil.ignore_patterns("__pycache__"))
    (destination / SETTINGS_FILE).write_text(json.dumps(settings.to_dict(), indent=2))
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
