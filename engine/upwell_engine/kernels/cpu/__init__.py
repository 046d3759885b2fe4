"""The native CPU kernels. Importing this works even where they were not built."""

from upwell_engine.kernels.cpu.kernels import CpuKernels
from upwell_engine.kernels.cpu.library import unavailable_reason

__all__ = ["CpuKernels", "unavailable_reason"]
