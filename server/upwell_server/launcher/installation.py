"""Finds a `tritonserver`, and sets up the bundled one so that its models run on this interpreter."""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from upwell_server.launcher.errors import LaunchError

SUPPORTED_PYTHONS = ("3.11", "3.12")
ALTERNATIVE = "or name another Triton with --tritonserver"


@dataclass(frozen=True)
class Installation:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def find_installation(tritonserver: str | None, directory: Path) -> Installation:
    """The Triton that the user named, or else the bundled one with its backend laid out in `directory`."""
    return _named(tritonserver) if tritonserver else _bundled(directory)


def _named(tritonserver: str) -> Installation:
    found = shutil.which(tritonserver)
    if not found:
        raise LaunchError(f"--tritonserver {tritonserver} is not an executable file")
    # Triton looks under /opt/tritonserver wherever it is installed.
    backends = Path(found).resolve().parent.parent / "backends"
    return Installation([found, f"--backend-directory={backends}"] if backends.is_dir() else [found])


def _bundled(directory: Path) -> Installation:
    python = sysconfig.get_python_version()
    require_supported(sys.platform, python, importlib.metadata.version("numpy"))
    try:
        root = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("pytriton")))
    except importlib.metadata.PackageNotFoundError:
        raise LaunchError(
            "the bundled Triton comes with the [server] extra: in Upwell's folder, "
            f'run pip install ".[server]", {ALTERNATIVE}'
        ) from None
    root /= "tritonserver"
    _link(
        directory / "backends/python",
        *(root / "backends/python").iterdir(),
        root / "python_backend_stubs" / python / "triton_python_backend_stub",
    )
    _link(directory / "lib", find_libpython(python, _library_folders()))
    return Installation(
        [str(root / "bin/tritonserver"), f"--backend-directory={directory / 'backends'}"],
        {
            "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", directory / "lib"),
            # The stub takes its packages from the first python3 on the path.
            "PATH": _prepend("PATH", _folder_with_our_python3(directory)),
        },
    )


def require_supported(platform: str, python: str, numpy: str) -> None:
    if platform != "linux":
        raise LaunchError(f"Triton Server runs on Linux only, and this is {platform}")
    if python not in SUPPORTED_PYTHONS:
        raise LaunchError(
            f"the bundled Triton needs Python {' or '.join(SUPPORTED_PYTHONS)}, and this is {python}; "
            f"install Upwell with one of those, {ALTERNATIVE}"
        )
    if not numpy.startswith("1."):
        raise LaunchError(
            f'the bundled Triton corrupts tensors under NumPy {numpy}; run pip install "numpy<2", '
            f"{ALTERNATIVE}"
        )


def find_libpython(python: str, folders: list[Path]) -> Path:
    name = f"libpython{python}.so.1.0"
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise LaunchError(
        f"Triton's Python backend needs {name}, which this Python lacks; install it "
        f"(apt install libpython{python}) or use a Python built with --enable-shared"
    )


def _library_folders() -> list[Path]:
    built_in = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    named = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    # A Python that was moved after its build has a stale LIBDIR, so the prefix goes first.
    return [Path(sys.base_prefix, "lib"), built_in, built_in / multiarch, *named]


def _folder_with_our_python3(directory: Path) -> Path:
    if sys.prefix != sys.base_prefix:
        return Path(sys.executable).parent
    # Outside a virtual environment, the python3 beside us may be another version.
    (directory / "bin").mkdir()
    (directory / "bin/python3").symlink_to(sys.executable)
    return directory / "bin"


def _link(folder: Path, *targets: Path) -> None:
    folder.mkdir(parents=True)
    for target in {target.name: target for target in targets}.values():
        (folder / target.name).symlink_to(target.absolute())


def _prepend(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
