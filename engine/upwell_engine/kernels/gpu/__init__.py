"""Kernels in the Triton language, and CUDA graphs. `hardware` and `graphs` import without that compiler.

The compiler builds a kernel again for each new alignment of a pointer, and each new divisibility of an
integer. So whatever changes from step to step is listed in `do_not_specialize`. It also reads a
kernel's annotations as its own types, so kernels carry none but `tl.constexpr`.

Kernels take no strides, and a part that fell back may hand them a view, so each launch asks for `contiguous`.
"""
