"""What stands in for the CUDA runtime where there is none."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from upwell_engine.kernels.gpu.hardware import Gpu

WAITS_FOR_THE_GPU = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "tensor"}


class Capturable(TorchFunctionMode):
    """Refuses, as a capture would, the calls that read a tensor on the host or make one there."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        assert name not in WAITS_FOR_THE_GPU, f"{name} is illegal in a capture"
        if name in ("__getitem__", "__setitem__"):
            indices = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            assert all(getattr(index, "dtype", None) != torch.bool for index in indices), "so is a mask"
        return function(*arguments, **(options or {}))


class InterpretedGpu(Gpu):
    """A replay runs the captured Python again, on the same static buffers."""

    def __init__(self, capability=80, multiprocessors=2):
        super().__init__(torch.device("cpu"), capability, multiprocessors)
        self.free = self.total = 2**30

    def memory(self):
        return self.free, self.total

    def release_unused_memory(self):
        pass

    def pin(self, tensor):
        return tensor.clone()

    def capture(self, works):
        with Capturable():
            works[-1]()
        return list(works)


def speed_up_the_interpreter():
    """Spares it the work that changes no result, which is most of its time."""
    from triton.runtime import interpreter

    # It would patch the whole language again for each launch and each call of a helper.
    patch_once = functools.cache(interpreter._patch_lang)

    def patch_for_good(function):
        patch_once(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good
    # It would repeat each sum and product in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It would build a table of every type for each operation.
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (
        np.dtype(np.uint64) if kind.scalar.is_ptr() else numpy_type(kind.scalar)
    )


def mend_loops_in_the_interpreter():
    """In Triton 3.6 it takes a loop's bound as int(array), which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_and_mend(tensor, *scope):
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_and_mend


def mend_the_scaled_matmul():
    """Before PyTorch 2.13, on a CPU it takes only one scale for a whole matrix."""
    if torch.__version__ < (2, 13):
        torch._scaled_mm = lambda x, y, rows, columns, out_dtype, **_: (
            x.float() @ y.float() * rows * columns
        ).to(out_dtype)
