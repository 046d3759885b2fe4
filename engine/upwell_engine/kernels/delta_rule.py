"""The gated delta rule in plain PyTorch, a token at a time: the definition of `Kernels.delta_rule`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.kernels.interface import Batch, DeltaRule


def delta_rule(qkvz: Tensor, gates: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
    assert batch.state_reads is not None and batch.state_writes is not None
    shape, offsets, writes = rule.shape, batch.query_offsets.tolist(), batch.state_writes.tolist()
    inputs, z = qkvz.float().tensor_split([shape.channels], dim=1)
    strengths, steps = gates.float().chunk(2, dim=1)
    strengths, decays = (
        strengths.sigmoid(),
        torch.exp(-rule.decay_rates * F.softplus(steps + rule.step_biases)),
    )
    reads = z.new_zeros(len(z), shape.value_heads, shape.value_dim)
    for sequence, slot in enumerate(batch.state_reads.tolist()):
        state = rule.states[slot].clone() if slot >= 0 else rule.states.new_zeros(shape.state_size)
        matrices = state[: shape.matrices_size].view(shape.value_heads, shape.key_dim, shape.value_dim)
        window = state[shape.matrices_size :].view(shape.taps - 1, shape.channels)
        for token in range(offsets[sequence], offsets[sequence + 1]):
            seen = torch.cat([window, inputs[token, None]])
            window.copy_(seen[1:])
            query, key, value = _heads(F.silu((seen * rule.convolution).sum(dim=0)), rule)
            matrices *= decays[token, :, None, None]
            matrices += key.mT * ((value - key @ matrices) * strengths[token, :, None, None])
            reads[token] = (query @ matrices)[:, 0] * shape.key_dim**-0.5
            if writes[token] >= 0:
                rule.states[writes[token]] = state
    normed = F.rms_norm(reads, [shape.value_dim], rule.norm.weight, rule.norm.eps).flatten(1)
    largest = torch.finfo(qkvz.dtype).max
    return (normed * F.silu(z)).clamp_(-largest, largest).to(qkvz.dtype)


def _heads(mixed: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """Q and K of unit length, and V, each as [value heads, 1, size]."""
    key_heads, value_heads, key_dim, value_dim, _ = rule.shape
    both, value = mixed.tensor_split([2 * key_heads * key_dim])
    both = both.view(2, key_heads, 1, key_dim).repeat_interleave(value_heads // key_heads, dim=1)
    query, key = both * torch.rsqrt(both.square().sum(dim=3, keepdim=True) + 1e-6)
    return query, key, value.view(value_heads, 1, value_dim)
