"""Keeps a row's bits from depending on its batch, in what transformers' modules compute on a CPU.

PyTorch computes the last few elements of a sigmoid, SiLU or GELU by another formula than the rest, and which
elements those are depends on the batch. Its `exp`, `erf` and `tanh` have no such seam.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import activations

from upwell_engine.kernels.interface import Kernels, Norm
from upwell_engine.kernels.reference import normalize
from upwell_engine.models.wrapped.weights import StandIn


def sigmoid(x: Tensor) -> Tensor:
    return x.neg().exp_().add_(1).reciprocal_()


def silu(x: Tensor, inplace: bool = False) -> Tensor:
    return torch.div(x, denominator := x.neg().exp_().add_(1), out=x if inplace else denominator)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        curve = (x * x).mul_(0.044715).add_(1).mul_(x).mul_(math.sqrt(2 / math.pi)).tanh_()
    else:
        curve = (x * math.sqrt(0.5)).erf_()
    return curve.add_(1).mul_(x).mul_(0.5)


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp_().log1p_().div_(beta))


SEAMLESS: dict[str, Callable[..., Tensor]] = {each.__name__: each for each in (sigmoid, silu, gelu, softplus)}
MODULES: dict[type, Callable[[Tensor], Tensor]] = {
    nn.SiLU: silu,
    activations.SiLUActivation: silu,
    activations.GELUActivation: gelu,
    activations.GELUTanh: lambda x: gelu(x, "tanh"),
}
# These sum in an order that depends on the shapes, or have a seam that nothing here mends.
VARYING = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "view_as_complex"}
VARYING |= {"mish", "elu", "log_sigmoid", "sigmoid_", "scaled_dot_product_attention"}


class Seamless(TorchFunctionMode):
    """Mends the calls that modules make directly. It slows every operation: enter it only if `is_needed`."""

    is_needed = False
    holds = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in SEAMLESS:
            self.is_needed = True
            return SEAMLESS[name](*args, **kwargs or {})
        if name in VARYING and not (name == "linear" and isinstance(args[1], StandIn)):
            # Rotary angles are often an outer product, which sums nothing.
            self.holds &= name == "matmul" and args[0].shape[-1] == 1
        return func(*args, **kwargs or {})


def replace_rowwise_modules(network: nn.Module, kernels: Kernels) -> None:
    for module in network.modules():
        if replacement := MODULES.get(type(module)) or _norm_kernel(module, kernels):
            module.forward = replacement


def _norm_kernel(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    """One call in place of seven, for an RMS norm that proves to compute the same."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or not isinstance(eps, float):
        return None
    weight: Any = getattr(module, "weight", None)
    if getattr(weight, "ndim", 0) != 1 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    noise = torch.randn(4, len(weight), generator=torch.Generator().manual_seed(0))
    x, gains = noise[1:] * torch.tensor([[1e-3], [1], [1e3]]), noise[0]
    try:
        # With other gains, since its own may all be 1, or may go unused.
        expected = torch.func.functional_call(module, {"weight": gains}, x[None])[0]
    except RuntimeError:  # It takes another shape.
        return None
    for offset in (0, 1):
        if torch.allclose(normalize(x, Norm(offset + gains, None, eps)), expected, rtol=1e-5, atol=1e-7):
            norm = Norm(offset + weight, None, eps)
            break
    else:
        return None
    return kernels.prebuild(lambda x, _: kernels.add_norm(x, None, norm)[0], len(weight))
