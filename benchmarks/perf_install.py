"""Installs NVIDIA's perf_analyzer in the user's cache, once, and prints the command's path."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

# Unpinned on an older glibc, pip would take release 0.1.0 without a word.
VERSION = "2.60.0"
CONDA_TOOLS = ("micromamba", "mamba", "conda")
SYSROOTS = {"x86_64": "sysroot_linux-64=2.39", "aarch64": "sysroot_linux-aarch64=2.39"}
LIBRARIES = ("libstdcxx>=14", "libzlib", "openssl=3")


class InstallError(Exception):
    """perf_analyzer cannot be made to run here."""


def command_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return cache / "upwell" / f"perf-analyzer-{VERSION}" / "bin" / "perf_analyzer"


def install() -> Path:
    """Returns a script that runs perf_analyzer. An install that does not start is made again."""
    script = command_path()
    if _starts([script]):
        return script
    if sys.platform != "linux" or platform.machine() not in SYSROOTS:
        raise InstallError("perf_analyzer is built only for Linux on x86-64 and Arm64")
    folder = script.parents[1]
    print(f"Installing perf_analyzer {VERSION} in {folder}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    command = [_download(folder / "wheel")]
    if not _starts(command):
        command = _newer_loader(folder / "libraries") + command
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    _run([script, "--version"])
    return script


def _download(target: Path) -> str | Path:
    wheel = ["--only-binary=:all:", f"--platform=manylinux_2_38_{platform.machine()}", "--no-deps"]
    _run([sys.executable, "-m", "pip", "install", *wheel, "--target", target, f"perf-analyzer=={VERSION}"])
    binary = target / "perf_analyzer" / "bin" / "perf_analyzer"
    binary.chmod(0o755)
    return binary


def _newer_loader(prefix: Path) -> list[str | Path]:
    """The words that run a program on conda-forge's glibc, leaving the system's alone."""
    # A shell function usually stands for these tools, and their setup records the program in a variable.
    candidates = [*CONDA_TOOLS, os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE")]
    tool = next((name for name in candidates if name and shutil.which(name)), None)
    if tool is None:
        raise InstallError(
            "perf_analyzer needs glibc 2.38, the libstdc++ of GCC 13 and OpenSSL 3, and does not start on "
            f"this system (glibc {platform.libc_ver()[1] or 'absent'}). Install one of "
            f"{', '.join(CONDA_TOOLS)} and run this again: it then gets those libraries from conda-forge"
        )
    packages = [SYSROOTS[platform.machine()], *LIBRARIES]
    _run([tool, "create", "--yes", "--prefix", prefix, "--override-channels", "-c", "conda-forge", *packages])
    (loader,) = prefix.glob("*/sysroot/lib64/ld-linux-*")
    return [loader, "--library-path", f"{loader.parent}:{prefix / 'lib'}"]


def _starts(command: list[str | Path]) -> bool:
    try:
        _run([*command, "--version"])
    except InstallError:
        return False
    return True


def _run(command: list[str | Path]) -> None:
    try:
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        raise InstallError(f"{shlex.join(map(str, command))} failed:\n{error.stdout}{error.stderr}") from None
    except OSError as error:
        raise InstallError(str(error)) from None


if __name__ == "__main__":
    try:
        print(install())
    except InstallError as error:
        sys.exit(f"perf: {error}")
