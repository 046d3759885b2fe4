"""Finds a `tritonserver`, and sets it up so that its Python models run in this environment."""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from upwell_server.launcher.errors import LaunchError

PYTHON = sysconfig.get_python_version()
SUPPORTED_PYTHONS = ("3.11", "3.12")
ALTERNATIVE = "or name another Triton with --tritonserver"


@dataclass(frozen=True)
class Installation:
    command: list[str]
    environment: dict[str, str]


def find_installation(tritonserver: str | None, directory: Path) -> Installation:
    """The Triton that the user named, or else the bundled one. What it lacks is laid out in `directory`."""
    executable = _named(tritonserver) if tritonserver else _bundled()
    root = executable.resolve().parent.parent
    backends = root / "backends"
    # The stub takes its packages from the first python3 on the path.
    environment = {"PATH": _prepend("PATH", _folder_with_our_python3(directory))}
    # NVIDIA's wheel has a stub for each Python version, and none where the backend looks for it.
    if (stubs := root / "python_backend_stubs").is_dir():
        _require_supported_here()
        stub = stubs / PYTHON / "triton_python_backend_stub"
        _link(directory / "backends/python", *(backends / "python").iterdir(), stub)
        _link(directory / "lib", find_libpython(PYTHON, _library_folders()))
        backends = directory / "backends"
        environment["LD_LIBRARY_PATH"] = _prepend("LD_LIBRARY_PATH", directory / "lib")
    # Without this flag, Triton looks under /opt/tritonserver wherever it is installed.
    flags = [f"--backend-directory={backends}"] if backends.is_dir() else []
    return Installation([str(executable), *flags], environment)


def _named(tritonserver: str) -> Path:
    found = shutil.which(tritonserver)
    if not found:
        raise LaunchError(f"--tritonserver {tritonserver} is not an executable file")
    return Path(found).absolute()


def _bundled() -> Path:
    _require_supported_here()
    try:
        wheel = importlib.metadata.distribution("nvidia-pytriton")
    except importlib.metadata.PackageNotFoundError:
        raise LaunchError(
            f"the bundled Triton is missing; install the [server] extra, {ALTERNATIVE}"
        ) from None
    return Path(str(wheel.locate_file("pytriton/tritonserver/bin/tritonserver")))


def _require_supported_here() -> None:
    require_supported(sys.platform, PYTHON, importlib.metadata.version("numpy"))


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
