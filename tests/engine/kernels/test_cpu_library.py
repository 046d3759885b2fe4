"""Building, loading and sharing a process with torch."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.engine.kernels.batches import same_bits
from upwell_engine.kernels.cpu import CpuKernels
from upwell_engine.kernels.cpu.library import LIMIT_VARIABLE

ROOT = Path(__file__).parents[3]
ONE_PRODUCT = """
import torch
from upwell_engine.kernels.cpu import CpuKernels
torch.set_num_threads(3)
kernels, x = CpuKernels(), torch.ones(400, 400)
"""
SHARES_THREADS = """
import os, re
from upwell_engine.kernels.cpu.library import load_library
assert load_library().native.upwell_has_threads()
x @ x, x.exp()
before = set(os.listdir("/proc/self/task"))
assert kernels.linear(x, kernels.pack_linear(x)).unique().tolist() == [400]
assert set(os.listdir("/proc/self/task")) == before
assert len(set(re.findall(r"/.*/libg?omp.*", open("/proc/self/maps").read()))) == 1
"""


def python(folder, *arguments, **environment):
    """Its output, when run on the engine in that folder."""
    environment = os.environ | {"PYTHONPATH": str(folder / "engine"), **environment}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def build_a_copy(folder, **environment):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    for name in ("engine", "server", "client", "export", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=unbuilt)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    python(folder, "setup.py", "build_ext", "--inplace", **environment)


def portable_compiler(path, real, *refused):
    """`real`, but quick, and without AVX or those flags."""
    patterns = "|".join(f"*{flag}*" for flag in ("-mavx", *refused))
    path.write_text(
        f'#!/bin/sh\ncase "$*" in {patterns}) exit 1;; esac\nexec {shutil.which(real)} "$@" -O0\n'
    )
    path.chmod(0o755)
    return str(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_uses_torchs_threads_and_starts_none():
    python(ROOT, "-c", ONE_PRODUCT + SHARES_THREADS)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_another_compiler_than_pythons_own_is_found_and_uses_torchs_threads_too(tmp_path, monkeypatch):
    (tools := tmp_path / "bin").mkdir()
    for name in ("as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    # Where there is no Clang, a GCC that refuses OpenMP's pragmas takes the same path.
    real = ["clang++"] if shutil.which("clang++") else ["c++", "-fopenmp"]
    portable_compiler(tools / "clang++", *real)
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    build_a_copy(tmp_path, PATH=str(tools))
    python(tmp_path, "-c", ONE_PRODUCT + SHARES_THREADS)


def test_python_threads_can_call_it_at_once():
    kernels, inputs = CpuKernels(quantization="int8"), torch.randn(40, 50, 200)
    weights = kernels.pack_linear(torch.randn(300, 200))
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[2]) as pool:
        results = list(pool.map(lambda x: kernels.linear(x, weights), inputs))
    assert same_bits(torch.cat(results), kernels.linear(inputs.flatten(0, 1), weights))


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        CpuKernels(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="int2"):
        CpuKernels(quantization="int2")
    monkeypatch.setenv(LIMIT_VARIABLE, "sse")
    with pytest.raises(ValueError, match=f"{LIMIT_VARIABLE} must be one of portable, "):
        CpuKernels()


def test_an_input_of_the_wrong_width_is_refused():
    kernels = CpuKernels()
    with pytest.raises(ValueError, match=r"\[2, 7\], not \[2, 8\]"):
        kernels.linear(torch.ones(2, 7), kernels.pack_linear(torch.ones(3, 8)))


@pytest.mark.slow
def test_without_a_compiler_the_build_succeeds_and_the_package_says_why(tmp_path):
    missing = str(tmp_path / "no-compiler")
    build_a_copy(tmp_path, CC=missing, CXX=missing)
    script = "from upwell_engine.kernels.cpu import unavailable_reason; print(unavailable_reason())"
    assert "install a C++17 compiler" in python(tmp_path, "-c", script)


@pytest.mark.slow
def test_a_compiler_without_openmp_or_avx_gives_one_portable_core(tmp_path):
    compiler = portable_compiler(tmp_path / "old-compiler", "c++", "-fopenmp", "-lgomp")
    build_a_copy(tmp_path, CC=compiler, CXX=compiler)
    script = "print(kernels.name, kernels.linear(x, kernels.pack_linear(x)).unique().tolist())"
    output = python(tmp_path, "-c", ONE_PRODUCT + script)
    assert "portable [400.0]" in output
    assert "without OpenMP" in output


@pytest.mark.skipif("UPWELL_TEST_SANITIZER" not in os.environ, reason="slow; set UPWELL_TEST_SANITIZER=1")
@pytest.mark.slow
def test_under_address_sanitizer(tmp_path):
    build_a_copy(tmp_path, CXXFLAGS="-fsanitize=address", LDFLAGS="-fsanitize=address")
    built = list(tmp_path.glob("engine/**/*.so"))
    assert built
    assert all(b"__asan_report" in library.read_bytes() for library in built)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    arguments = [
        "-m",
        "pytest",
        "-qs",
        "tests/engine/kernels",
        "-m",
        "not slow",
        "-k",
        "not test_cpu_library",
    ]
    python(tmp_path, *arguments, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
