"""The `Kernels` interface on a GPU. A part that fails its self-check may be left to the reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.kernels.adapters import Adapted, add_adapters
from upwell_engine.kernels.experts import StackedExperts
from upwell_engine.kernels.gpu import adapters, recurrent, rowwise, sampling
from upwell_engine.kernels.gpu import attention as paged
from upwell_engine.kernels.gpu.experts import mix
from upwell_engine.kernels.gpu.graphs import GraphedForward
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.gpu.matmul import matmul, tile_for
from upwell_engine.kernels.gpu.self_check import Fallbacks, check_experts, check_matrix, check_replay
from upwell_engine.kernels.gpu.tiles import tiles_for
from upwell_engine.kernels.interface import (
    Activation,
    Attention,
    Batch,
    BatchLimits,
    DeltaRule,
    Draws,
    ExpertWeights,
    Forward,
    Mixture,
    Norm,
    Penalties,
)
from upwell_engine.kernels.quantization import FP8, Matrix, Quantized, moved
from upwell_engine.kernels.reference import Linear, ReferenceKernels


@dataclass(frozen=True)
class Offloaded(Linear):
    """Its weight lives in pinned host memory, and visits the GPU for each use."""


class GpuKernels(ReferenceKernels):
    name = "triton"

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        cache_dtype: torch.dtype | None = None,
        quantization: str | None = None,
        *,
        deterministic: bool = False,
        graphs: bool = True,
        offload_bytes: int = 0,
        max_lora_rank: int = 16,
        fallbacks: Fallbacks | None = None,
    ) -> None:
        super().__init__(gpu.device, dtype, cache_dtype, quantization)
        self.gpu, self.tiles, self.deterministic = gpu, tiles_for(gpu), deterministic
        self.fallbacks = fallbacks or Fallbacks()
        # A step that streams weights waits for the bus, not for Python.
        self._graphs = graphs and not offload_bytes
        self._bytes_to_offload, self._max_lora_rank = offload_bytes, max_lora_rank
        self._checked_forms: set[tuple[Any, ...]] = set()
        self._plans: dict[paged.Launch, Tensor] | None = None

    def _store(self, weight: Matrix, quantization: str | None) -> Matrix:
        stored = super()._store(weight, quantization)
        # Each form is a kernel of its own, and only the checkpoint says which will run.
        if isinstance(stored, Quantized) and (stored.codes.dtype == FP8 or isinstance(weight, Quantized)):
            outputs = stored.shape[0]
            if (form := (*stored.form, outputs % 16 == 0)) not in self._checked_forms:
                self._checked_forms.add(form)
                check_matrix(self, stored.narrow(0, 0, min(48 + outputs % 16, outputs)))
        return stored

    def pack_linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear:
        packed = super().pack_linear(weight, bias, activation=activation, gated=gated)
        if self._bytes_to_offload <= 0:
            return packed
        return Offloaded(moved(packed.weight, self._offload), packed.bias, activation, gated)

    def pack_experts(self, mixture: Mixture, weights: ExpertWeights) -> StackedExperts:
        packed = super().pack_experts(mixture, weights)
        if packed.form not in self._checked_forms:
            self._checked_forms.add(packed.form)
            check_experts(self, packed)
        return packed.moved(self._offload) if self._bytes_to_offload > 0 else packed

    def _offload(self, tensor: Tensor) -> Tensor:
        self._bytes_to_offload -= tensor.nbytes
        return self.gpu.pin(tensor)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        if "norm" in self.fallbacks:
            return super().add_norm(x, residual, norm)
        return rowwise.add_norm(x, residual, norm)

    def linear(self, x: Tensor, weights: Linear, adapted: Adapted | None = None) -> Tensor:
        weight = weights.weight
        if isinstance(weights, Offloaded):
            weight = moved(weight, lambda tensor: tensor.to(self.device, non_blocking=True))
        if isinstance(weight, Tensor) and not self.deterministic:
            y = F.linear(x, weight, weights.bias)
        elif "matmul" in self.fallbacks:
            return super().linear(x, replace(weights, weight=weight), adapted)
        else:
            y = matmul(x, weight, self.gpu, self.tiles, self.deterministic)
            if weights.bias is not None:
                y += weights.bias
        if adapted and "adapters" in self.fallbacks:
            add_adapters(x, y, adapted)
        elif adapted:
            adapters.add_adapters(x, y, adapted, self._max_lora_rank, self.gpu)
        if weights.activation:
            y = self.activate(y, weights.activation, weights.gated)
        return y.float() if weights.float32_output else y

    def experts(
        self, x: Tensor, scores: Tensor, experts: StackedExperts, shared: Tensor | None = None
    ) -> Tensor:
        if not self._graphs:
            experts = experts.moved(lambda tensor: tensor.to(self.device, non_blocking=True))
        if "experts" in self.fallbacks:
            return super().experts(x, scores, experts, shared)
        rows_each = len(x) * experts.mixture.chosen // experts.mixture.experts
        tile = tile_for(rows_each, self.tiles, self.deterministic)
        return mix(x, scores, experts, shared, self.gpu, tile, self.activate)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if "activation" in self.fallbacks:
            return super().activate(x, activation, gated)
        return rowwise.activate(x, activation, gated)

    def rope_and_store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        if "rope" in self.fallbacks:
            return super().rope_and_store(qkv, attention, batch)
        return rowwise.rope_and_store(qkv, attention, batch.for_window(attention.window))

    def attend(self, query: Tensor, attention: Attention, batch: Batch) -> Tensor:
        if "attention" in self.fallbacks:
            return super().attend(query, attention, batch)
        chosen = paged.launches(len(query), attention, self.gpu, self.tiles, self.deterministic)
        plans = {} if self._plans is None else self._plans
        return paged.attend(query, attention, batch.for_window(attention.window), self.gpu, chosen, plans)

    def delta_rule(self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
        if "delta_rule" in self.fallbacks:
            return super().delta_rule(qkvz, gates, rule, batch)
        return recurrent.delta_rule(qkvz, gates, rule, batch)

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """Within it every `attend` is on the same batch, so they share their plans."""
        self._plans = {}
        try:
            yield
        finally:
            self._plans = None

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        (super().penalize if "sampling" in self.fallbacks else sampling.penalize)(logits, penalties)

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        (super().mask if "sampling" in self.fallbacks else sampling.mask)(logits, rows, allowed)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        if draws.all_greedy or "sampling" in self.fallbacks:
            return super().sample(logits, draws)
        return sampling.sample(logits, draws)

    def accelerate(self, forward: Forward, limits: BatchLimits) -> Forward:
        fallbacks, forward = self.fallbacks, self.one_step()(forward)
        if not self._graphs:
            return forward
        if "rope" in fallbacks or "attention" in fallbacks:
            fallbacks.add("cuda_graphs", "the reference's rope and attention wait for the GPU")
        if "delta_rule" in fallbacks:
            fallbacks.add("cuda_graphs", "the reference's delta rule waits for the GPU")
        if "experts" in fallbacks:
            fallbacks.add("cuda_graphs", "the reference's experts wait for the GPU")
        if "adapters" in fallbacks or "matmul" in fallbacks:
            # The reference's adapters wait for the GPU, so only steps without any are graphed.
            limits = replace(limits, has_adapters=False)
        graphed = fallbacks.attempt("cuda_graphs", lambda: GraphedForward(forward, limits, self.gpu))
        if graphed:
            fallbacks.attempt("cuda_graphs", lambda: check_replay(self, graphed, forward))
        return graphed if graphed and "cuda_graphs" not in fallbacks else forward
