"""Finds and loads the build of csrc/ for the best instruction set that this processor has."""

import ctypes
import functools
import importlib.util
import logging
import os
import platform

# Before any library is loaded, so that its OpenMP runtime resolves to the one that torch brought.
import torch

from upwell_engine.kernels.cpu import calls

BUILDS = {"x86_64": ("avx2", "avx512bw", "avx512", "avx512bf16", "amx"), "aarch64": ("neon", "i8mm")}
INSTRUCTION_SETS = ("portable", *BUILDS.get(platform.machine(), ()))
LIMIT_VARIABLE = "UPWELL_CPU_INSTRUCTIONS"

logger = logging.getLogger(__name__)


class Library:
    def __init__(self, name: str, native: ctypes.CDLL) -> None:
        self.name, self.native = name, native
        if self.native.upwell_interface_version() != calls.INTERFACE_VERSION:
            raise OSError(f"{native._name} was built from another version of upwell; reinstall it")
        self.native.upwell_packed_bytes.restype = calls.Integer
        self.native.upwell_run.argtypes = [calls.Address, calls.Integer, calls.Integer]
        self.native.upwell_run.restype = ctypes.c_char_p

    def packed_bytes(self, weights: calls.Weights) -> int:
        return self.native.upwell_packed_bytes(ctypes.byref(weights))

    def grouped_bytes(self, matrix: calls.Grouped) -> int:
        self.native.upwell_grouped_bytes.restype = calls.Integer
        return self.native.upwell_grouped_bytes(ctypes.byref(matrix))

    def run(self, call_list: ctypes.Array[calls.Call]) -> None:
        if refusal := self.native.upwell_run(call_list, len(call_list), torch.get_num_threads()):
            raise ValueError(f"the CPU kernels cannot run this batch: {refusal.decode()}")


@functools.cache
def _load(name: str) -> Library:
    """Raises OSError if that build is missing or cannot be used."""
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    if spec is None or spec.origin is None:
        raise OSError("the CPU kernels were not built; install a C++17 compiler, then reinstall upwell")
    # ctypes releases the GIL during each call.
    return Library(name, ctypes.CDLL(spec.origin))


def load_library(ceiling: str | None = None) -> Library:
    limit = ceiling or os.environ.get(LIMIT_VARIABLE)
    if limit and limit not in INSTRUCTION_SETS:
        raise ValueError(f"{LIMIT_VARIABLE} must be one of {', '.join(INSTRUCTION_SETS)}, not {limit!r}")
    portable = _load("portable")
    if not portable.native.upwell_has_threads():
        logger.warning("The CPU kernels were built without OpenMP, so they use one core.")
    usable = INSTRUCTION_SETS[1 : portable.native.upwell_instruction_sets()]
    if limit == "amx" and limit not in usable:
        logger.warning("%s is amx, but this processor has no AMX.", LIMIT_VARIABLE)
    # AMX has run only on a model of it, and bfloat16 dot products are slow on some cores.
    only_if_asked = {"amx"} if portable.native.upwell_has_quick_bfloat_dot() else {"amx", "avx512bf16"}
    for name in reversed(usable):
        above_limit = limit and INSTRUCTION_SETS.index(name) > INSTRUCTION_SETS.index(limit)
        if above_limit or name in only_if_asked - {limit}:
            continue
        try:
            if name == "amx" and (code := portable.native.upwell_request_tiles()):
                raise OSError(f"the system denies it: {os.strerror(code)}")
            return _load(name)
        except OSError as error:
            logger.warning("This processor has %s, but it goes unused: %s", name, error)
    return portable


def unavailable_reason() -> str | None:
    """Why there are no native kernels here, or None if there are."""
    try:
        _load("portable")
    except OSError as error:
        return str(error)
    return None
