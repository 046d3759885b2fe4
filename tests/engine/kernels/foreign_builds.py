"""Builds that this processor cannot run: AMX on a model of its instructions, and Arm under QEMU."""

import bisect
import ctypes
import functools
import mmap
import runpy
import subprocess
from pathlib import Path

import numpy as np
import torch

from upwell_engine.kernels.cpu import calls
from upwell_engine.kernels.cpu.library import Library

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ARM_COMPILER, ARM_ROOT = "aarch64-linux-gnu-g++", "/usr/aarch64-linux-gnu"
# Each is the oldest core that runs its build. The last two are Graviton 2's and, in effect, Graviton 3's.
ARM_CORES = {"portable": "cortex-a72", "neon": "neoverse-n1", "i8mm": "max"}
MODELS = {"vnni": [], "amx": ["-DUPWELL_AMX", "-include", HERE / "amx_model.h"]}
SHARED_BYTES = 1 << 30


@functools.cache
def compiled(folder, name):
    setup = runpy.run_path(str(ROOT / "setup.py"))
    if name in MODELS:
        # Vectors of 16 lanes, which the compiler splits to fit this processor.
        command = ["c++", "-DUPWELL_AVX512_MODEL", *MODELS[name], "-march=native", "-Wno-psabi"]
    else:
        command = [ARM_COMPILER, *setup["BUILDS"]["aarch64"].get(name, [])]
    source, library = ROOT / setup["SOURCES"] / "library.cpp", folder / f"{name}.so"
    subprocess.run(
        [*command, *setup["FLAGS"], "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True
    )
    return library


@functools.cache
def foreign_library(folder, name):
    path = compiled(folder, name)
    return Library(name, ctypes.CDLL(path)) if name in MODELS else Emulated(name, path, ARM_CORES[name])


class Emulated(Library):
    """Copies all that a call points at into memory which the emulated process shares, and back."""

    def __init__(self, name, path, core):
        program, shared = path.with_name("emulated"), path.with_suffix(f".{core}")
        if not program.exists():
            subprocess.run([ARM_COMPILER, HERE / "emulated.cpp", "-o", program], check=True)
        with shared.open("w+b") as file:
            file.truncate(SHARED_BYTES)
            self._memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        command = ["qemu-aarch64", "-L", ARM_ROOT, "-cpu", core, program, path, shared, str(SHARED_BYTES)]
        # It ends with its input.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.name, self._base = name, int(self._process.stdout.readline())

    def ask(self, function, argument=None, *numbers):
        regions = _merged(_regions(argument, set()))
        starts = [start for start, _ in regions]
        places = np.cumsum([0] + [(end - start + 127) // 64 * 64 for start, end in regions]).tolist()
        # Each keeps its place in a cache line.
        places = [place + start % 64 for place, start in zip(places, starts, strict=False)]

        def place_of(address):
            index = bisect.bisect(starts, address) - 1
            return (
                places[index] + address - starts[index]
                if index >= 0 and address <= regions[index][1]
                else None
            )

        def copy(start, end, back=False):
            pair = self._memory.ctypes.data + place_of(start), start
            ctypes.memmove(*(reversed(pair) if back else pair), end - start)

        for region in regions:
            copy(*region)
        for start, end, holds_addresses in _regions(argument, set()):
            if holds_addresses:
                words = self._memory[place_of(start) :][: end - start].view(np.int64)
                for index, word in enumerate(_words(start, end)):
                    if (place := place_of(word)) is not None:
                        words[index] = self._base + place
        first = 0 if argument is None else self._base + place_of(ctypes.addressof(argument))
        print(function, first, *[*numbers, 0, 0][:2], file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the emulated kernels ended with {self._process.wait()}"
        for start, end, holds_addresses in _regions(argument, set()):
            if not holds_addresses:
                copy(start, end, back=True)
        return answer.strip()

    def packed_bytes(self, weights):
        return int(self.ask("upwell_packed_bytes", weights))

    def grouped_bytes(self, matrix):
        return int(self.ask("upwell_grouped_bytes", matrix))

    def run(self, call_list):
        if refusal := self.ask("upwell_run", call_list, len(call_list), torch.get_num_threads()):
            raise ValueError(f"the CPU kernels cannot run this batch: {refusal}")


def _words(start, end):
    return list((ctypes.c_int64 * ((end - start) // 8)).from_address(start))


def _regions(value, seen):
    """(start, end, whether it holds addresses) of all that a structure keeps alive."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if value.numel():
            last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            end = value.data_ptr() + (last + 1) * value.itemsize
            yield value.data_ptr(), end, hasattr(value, "referents")
        value = getattr(value, "referents", None)
    if isinstance(value, calls.Structure | ctypes.Array):
        yield ctypes.addressof(value), ctypes.addressof(value) + ctypes.sizeof(value), True
        value = getattr(value, "referents", None)
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _regions(each, seen)


def _merged(regions):
    merged = []
    for start, end, _ in sorted(regions):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
