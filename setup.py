"""What pyproject.toml cannot say: how to build the CPU kernels, and where the model repository goes."""

import copy
import os
import platform
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import BaseError, CCompilerError

SOURCES = Path("engine/upwell_engine/kernels/cpu/csrc")
COMPILERS = ["c++", "g++", "clang++"]
# Left to itself, a compiler may fuse a product in one tile shape only, which breaks batch invariance.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = ["-DUPWELL_AVX512", *AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# GCC 12 warns about its own AVX-512 header.
AVX512 += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]
VNNI = [*AVX512, "-DUPWELL_VNNI", "-mavx512vnni"]
BUILDS = {
    "x86_64": {
        "avx2": ["-DUPWELL_AVX2", *AVX2],
        "avx512bw": AVX512,
        "avx512": VNNI,
        "avx512bf16": [*VNNI, "-DUPWELL_BFLOAT_DOT"],
        "amx": [*VNNI, "-DUPWELL_AMX"],
    },
    "aarch64": {
        "neon": ["-DUPWELL_NEON", "-march=armv8.2-a+dotprod"],
        "i8mm": ["-DUPWELL_NEON", "-DUPWELL_I8MM", "-march=armv8.2-a+dotprod+i8mm"],
    },
}
INSTRUCTION_SETS = {"portable": [], **BUILDS.get(platform.machine(), {})}
# Two ways to torch's pool of threads, each as flags to compile and to link: GCC's pragmas, or direct calls.
THREADING = [(["-fopenmp"], ["-fopenmp"]), (["-DUPWELL_LIBGOMP"], ["-lgomp"])]
THREADING_PROBE = """
#if defined(_OPENMP) && defined(__clang__)
#error Clang's OpenMP is not torch's, so the build will call libgomp instead
#endif
extern "C" int omp_get_max_threads();
int threads() { return omp_get_max_threads(); }
"""


class BuildWithModelRepository(build_py):
    """Puts the model repository inside a wheel. An editable install finds it in the checkout."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            inside = Path(self.build_lib, "upwell_server", "model_repository")
            shutil.rmtree(inside, ignore_errors=True)
            shutil.copytree("model_repository", inside, ignore=shutil.ignore_patterns("__pycache__"))


class BuildKernels(build_ext):
    """One library for each instruction set. Without a compiler, the install goes on without them."""

    def run(self) -> None:
        # The default is whichever compiler built Python, which this machine need not have.
        default = (sysconfig.get_config_var("CXX") or "c++").split()[0]
        if not shutil.which(default) and (found := next(filter(shutil.which, COMPILERS), None)):
            os.environ.setdefault("CXX", found)
        super().run()

    def build_extensions(self) -> None:
        self.parallel = True
        if threading := next((flags for flags in THREADING if self._builds_with(*flags)), None):
            for extension in self.extensions:
                extension.extra_compile_args += threading[0]
                extension.extra_link_args += threading[1]
        else:
            self.warn("GNU OpenMP (libgomp) was not found: the CPU kernels will use one core, if they build")
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # The builds share one object file's name, so each needs a folder of its own.
        own = copy.copy(self)
        own.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(own, extension)

    def _builds_with(self, compile_flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text(THREADING_PROBE)
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(
                    objects, f"{probe}.so", extra_postargs=link_flags, target_lang="c++"
                )
            except (BaseError, CCompilerError):
                return False
        return True

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        """Atomic, so that a server that starts during an in-place build never loads half a library."""
        os.replace(shutil.copy2(infile, f"{outfile}.new"), outfile)
        return outfile, True


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildKernels, "build_py": BuildWithModelRepository},
        ext_modules=[
            Extension(
                f"upwell_engine.kernels.cpu._{name}",
                [str(SOURCES / "library.cpp")],
                depends=sorted(map(str, SOURCES.glob("*.h"))),
                extra_compile_args=[*FLAGS, *flags],
                language="c++",
                optional=True,
            )
            for name, flags in INSTRUCTION_SETS.items()
        ],
    )
