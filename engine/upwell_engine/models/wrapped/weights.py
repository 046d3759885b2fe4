"""Moves a network's matrices onto our kernels, and leaves stand-ins in its modules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from upwell_engine.kernels.interface import Kernels, Packed
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.models.wrapped.experts import Experts

Rowwise = Callable[[Tensor], Tensor]
# A rounded router picks other experts, and is too small to save anything.
ROUTERS = {"gate", "router"}
DESCRIBING = {"size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__"}
PROPERTIES = {"dtype", "device", "shape", "ndim", "requires_grad", "is_cuda", "is_meta", "grad_fn"}


class InPlaceKernels(ReferenceKernels):
    """Computes in float32 on the host, from the weights where transformers has put them."""

    def _place(self, weight: Tensor) -> Tensor:
        return weight


class StandIn(Tensor):
    """Has a weight's shape and type, and none of its memory. Whatever is done with it gives the right result.

    Linear layers and look-ups go to the kernels. Anything else gets the numbers from `whole`.
    """

    whole: Callable[[], Tensor]
    rows: Callable[[Any], Tensor] | None = None
    project: Rowwise | None = None

    @classmethod
    def of(cls, shape: torch.Size, like: Tensor, **parts: Any) -> "StandIn":
        stand_in = like.new_empty(()).expand(shape).as_subclass(cls)
        vars(stand_in).update(parts)
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        first, second, third = (*args, None, None, None)[:3]
        if func is F.linear and isinstance(second, cls) and second.project:
            return _with_bias(second.project, kwargs.get("bias", third), args[0])
        if func is F.embedding and isinstance(second, cls) and second.rows and not kwargs.get("max_norm"):
            return second.rows(first)
        if name == "__getitem__" and isinstance(first, cls) and first.rows and _is_index(second):
            return first.rows(torch.as_tensor(second))
        with torch._C.DisableTorchFunctionSubclass():
            if name in DESCRIBING or (name == "__get__" and func.__self__.__name__ in PROPERTIES):
                return func(*args, **kwargs)
            if name in ("float", "to", "type") and func(*args, **kwargs) is first:
                return first
        read = partial(torch.utils._pytree.tree_map_only, cls, lambda each: each.whole())
        return func(*read(args), **read(kwargs))


def _is_index(index: Any) -> bool:
    return type(index) is int or (isinstance(index, Tensor) and index.dtype == torch.int64)


def _with_bias(multiply: Rowwise, bias: Tensor | None, x: Tensor) -> Tensor:
    return multiply(x) if bias is None else multiply(x).add_(bias)


@dataclass
class Matrix:
    """The `weight` of one or more modules."""

    stored: Tensor
    modules: list[Any] = field(default_factory=list)
    is_router: bool = False
    is_multiplied: bool = False
    is_read_whole: bool = False
    """Its module computes with it in some way of its own, so it stays a plain tensor."""

    def read_whole(self) -> Tensor:
        # The same tensor each time, since a module may change it in place.
        if not self.is_read_whole:
            self.stored, self.is_read_whole = self.stored.to(torch.float32, copy=True), True
        return self.stored


class Weights:
    """At first the network computes in float32 from the weights as stored. `pack` then moves them."""

    def __init__(self, network: Any) -> None:
        self._network, self._head = network, network.get_output_embeddings()
        self._linears = {module for module in network.modules() if _is_linear(module)}
        self._experts = [Experts(module) for module in network.modules() if Experts.fits(module)]
        by_tensor: dict[int, Matrix] = {}
        for name, module in network.named_modules():
            if isinstance(weight := module._parameters.get("weight"), Tensor) and weight.ndim == 2:
                matrix = by_tensor.setdefault(id(weight), Matrix(weight))
                matrix.modules.append(module)
                matrix.is_router |= bool(ROUTERS & set(name.split(".")[-2:]))
                matrix.is_multiplied |= module in self._linears
        self._matrices = list(by_tensor.values())
        self._host = InPlaceKernels()
        self.packed: dict[nn.Module, Packed] = {}
        """Of each linear module that `pack` has moved to the kernels."""
        for matrix in self._matrices:
            self._use_in_place(matrix)
        for experts in self._experts:
            for name, stored in experts.stored.items():
                widened = partial(lambda stored, index: stored[index].float(), stored)
                stand_in = StandIn.of(stored.shape, torch.empty(0), whole=stored.float, rows=widened)
                experts.module._parameters[name] = stand_in
        # transformers keeps some weights in float32 whatever it is asked for. They stay so on a GPU.
        tensors = self._plain_tensors()
        self._is_narrow = is_narrow = any(each.stored.dtype != torch.float32 for each in self._matrices)
        self._precise = {id(each) for each in tensors if is_narrow and each.dtype == torch.float32}
        self._precise |= {id(each) for each in network.buffers() if each.dtype == torch.float32}
        for tensor in tensors:
            # Copies, or one small view would keep a whole file mapped.
            tensor.data = tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

    def _plain_tensors(self) -> list[Tensor]:
        tensors = (*self._network.parameters(), *self._network.buffers())
        return [each for each in tensors if not isinstance(each, StandIn)]

    def _use_in_place(self, matrix: Matrix) -> None:
        def multiply(x: Tensor) -> Tensor:
            matrix.is_multiplied = True
            return _multiplying(self._host, self._host.pack_linear(self._turned(matrix)), x.shape[-1])(x)

        parts = {"whole": matrix.read_whole, "rows": lambda ids: matrix.stored[ids].float()}
        self._install(matrix, StandIn.of(matrix.stored.shape, torch.empty(0), project=multiply, **parts))

    def _install(self, matrix: Matrix, weight: Any) -> None:
        for module in matrix.modules:
            module._parameters["weight"] = weight
            vars(module).pop("forward", None)
            if module in self._linears and isinstance(weight, StandIn) and (multiply := weight.project):
                has_bias = module.bias is not None
                module.forward = partial(_with_bias, multiply, module.bias) if has_bias else multiply

    def _turned(self, matrix: Matrix) -> Tensor:
        """[outputs, inputs]."""
        return matrix.stored.T if isinstance(matrix.modules[0], Conv1D) else matrix.stored

    def use_our_experts(self) -> None:
        """Still in place, so that the check covers them."""
        for experts in self._experts:
            experts.run_on(
                lambda matrix: _multiplying(self._host, self._host.pack_linear(matrix), matrix.shape[1])
            )

    def sizes(self) -> tuple[int, int]:
        """How many weights are in matrices that may be quantised, and how many are not."""
        rounded = [each.stored for each in self._matrices if each.is_multiplied and not each.is_read_whole]
        rounded += [stored for experts in self._experts for stored in experts.stored.values()]
        count = sum(each.numel() for each in rounded)
        return count, sum(each.numel() for each in self._network.parameters()) - count

    def pack(self, kernels: Kernels, dtype: torch.dtype) -> None:
        """Lets go of each stored matrix as soon as the kernels have theirs."""
        on_cpu = kernels.device.type == "cpu"
        like = torch.empty(0, dtype=torch.float32 if on_cpu else dtype, device=kernels.device)
        for tensor in self._plain_tensors():
            is_cast = tensor.is_floating_point() and id(tensor) not in self._precise
            tensor.data = tensor.to(like.device, like.dtype if is_cast else tensor.dtype)
        self._matrices.sort(key=lambda each: each.stored.numel())
        while self._matrices:
            matrix = self._matrices.pop()
            self._install(matrix, self._packed(matrix, kernels, dtype, like))
        while self._experts:
            experts = self._experts.pop()
            experts.run_on(
                lambda matrix: _multiplying(kernels, kernels.pack_linear(matrix.to(dtype)), matrix.shape[1])
            )
            for name in experts.stored:
                experts.module._parameters[name] = None

    def _packed(self, matrix: Matrix, kernels: Kernels, dtype: torch.dtype, like: Tensor) -> Tensor:
        is_table = any(isinstance(each, nn.Embedding) for each in matrix.modules)
        is_router = matrix.is_router or not (is_table or self._linears.intersection(matrix.modules))
        if matrix.is_read_whole or not (matrix.is_multiplied or is_table):
            return matrix.stored.to(like, copy=True)
        stored = self._turned(matrix)
        weight, packed, multiply = stored.to(dtype), None, None
        # Some checkpoints in 16 bits hold their routers in float32, and rounded ones pick other experts.
        if self._is_narrow and stored.dtype == torch.float32 and kernels.device.type == "cpu":
            weight = weight if torch.equal(weight.float(), stored) else stored
        (count, width), is_turned = weight.shape, isinstance(matrix.modules[0], Conv1D)
        if matrix.is_multiplied:
            if self._head in matrix.modules:
                # A layer norm leaves a few huge channels, which magnify any rounding in the head.
                bears_int8 = not any(isinstance(each, nn.LayerNorm) for each in self._network.modules())
                packed = kernels.pack_head(weight, bears_int8)
            else:
                packed = kernels.pack_head(weight, False) if is_router else kernels.pack_linear(weight)
            self.packed |= dict.fromkeys(self._linears.intersection(matrix.modules), packed)
            multiply = _multiplying(kernels, packed, width)
            if like.dtype != torch.float32 and self._head not in matrix.modules:
                multiply = partial(_in_type, multiply, like.dtype)
        table = kernels.pack_embedding(weight, packed)

        def rows(ids: Tensor) -> Tensor:
            return kernels.embed(ids.flatten().to(like.device, torch.int32), table).view(*ids.shape, width)

        def whole() -> Tensor:
            return rows(torch.arange(count)).T if is_turned else rows(torch.arange(count))

        parts = {"whole": cache(whole), "rows": None if is_turned else rows, "project": multiply}
        return StandIn.of(matrix.stored.shape, like, **parts)


def _multiplying(kernels: Kernels, packed: Packed, inputs: int) -> Rowwise:
    return kernels.prebuild(lambda x, _: kernels.linear(x, packed), inputs)


def _in_type(multiply: Rowwise, dtype: torch.dtype, x: Tensor) -> Tensor:
    """Modules may widen an input along with its weight, which the kernels hold in `dtype` alone."""
    return multiply(x.to(dtype)).to(x.dtype)


def _is_linear(module: nn.Module) -> bool:
    """A subclass may only spell the product in another way, or may do more."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear):
        return False
    x = torch.randn(1, 2, module.in_features, generator=torch.Generator().manual_seed(0)).to(module.weight)
    try:
        ours, theirs = F.linear(x, module.weight, module.bias).float(), module(x).float()
        return ours.shape == theirs.shape and ours.dist(theirs) <= ours.norm() * 2 * torch.finfo(x.dtype).eps
    except Exception:  # It takes other arguments.
        return False
