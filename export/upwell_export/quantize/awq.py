"""AWQ (Lin et al., 2023): enlarge the weights of busy inputs before rounding, and shrink the inputs.

The shrinking is folded into the norm or the matrix that makes the input, so the model computes as before.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from upwell_export.compression.layers import Layer, LayeredModel, dense_parts
from upwell_export.compression.walk import Stream, matmul_dtype
from upwell_export.errors import ExportError
from upwell_export.quantize.grid import Grid, Rounded, Scheme

EXPONENTS = tuple(step / 10 for step in range(10))
QUIETEST_INPUT = 1e-4  # As a share of the busiest. It bounds the gains, which must suit float16.


def awq(model: LayeredModel, scheme: Scheme, tokens: Tensor) -> Iterator[tuple[Layer, dict[str, Rounded]]]:
    stream = Stream(model, tokens)
    for layer in model.layers("AWQ"):
        stages = [
            (stage.weights, stage.hessian(), stage.inputs.abs().mean(0, dtype=torch.float32))
            for stage in stream.through(layer)
        ]
        for weights, hessian, activity in stages:
            if not hessian.diagonal().isfinite().all():
                raise ExportError("The model's activations on the calibration text are not finite.")
            rescale(layer, weights, hessian, activity, scheme)
        rounded = {
            name: _clipped(weight, hessian, scheme).round(weight)
            for weights, hessian, _ in stages
            for name, weight in weights.items()
        }
        yield layer, rounded


def rescale(
    layer: Layer, weights: dict[str, Tensor], hessian: Tensor, activity: Tensor, scheme: Scheme
) -> None:
    """Changes the layer, and `hessian` with it."""
    model, reader = layer.architecture, next(iter(weights))
    if not (maker := _maker(layer, reader)) or not activity.any():
        return
    # Query heads that share a value head must share its gains.
    sharing = model.heads // model.kv_heads if reader == layer.parts.attention.output.name else 1
    shape = (-1, sharing, model.head_dim if sharing > 1 else 1)
    activity = activity.view(shape).mean(1, keepdim=True).expand(shape).flatten()
    gains = _best_gains(torch.cat(list(weights.values())), hessian, activity, scheme)
    for weight in weights.values():
        weight *= gains
    hessian.div_(gains).div_(gains[:, None])
    made = gains.view(shape)[:, 0].flatten()
    for kind in ("weight", "bias"):
        if (tensor := layer.tensors.get(f"{maker}.{kind}")) is not None:
            # Where queries, keys and values are one matrix, the values come last.
            tensor[-len(made) :].view(len(made), -1).div_(made[:, None])


def _maker(layer: Layer, reader: str) -> str | None:
    """The norm or matrix whose outputs scale `reader`'s inputs. An ungated MLP's activation allows none."""
    attention, mlp = dense_parts(layer.parts)
    return {
        attention.qkv.names[0]: layer.parts.attention_norm.name,
        attention.output.name: attention.qkv.names[-1],
        mlp.up.names[0]: layer.parts.mlp_norm.name,
        mlp.down.name: mlp.up.names[1] if mlp.up.gated else None,
    }[reader]


def _best_gains(weight: Tensor, hessian: Tensor, activity: Tensor, scheme: Scheme) -> Tensor:
    activity = (activity / activity.max()).clamp(min=QUIETEST_INPUT)
    activity /= activity.log().mean().exp()
    fast_hessian = hessian.to(matmul_dtype())

    def output_error(gains: Tensor) -> float:
        enlarged = weight * gains
        errors = Grid.spanning(enlarged, scheme).nearest(enlarged).div_(gains).sub_(weight)
        return errors.mul_(errors.to(fast_hessian.dtype) @ fast_hessian).sum().item()

    return min((activity**exponent for exponent in EXPONENTS), key=output_error)


def _clipped(weight: Tensor, hessian: Tensor, scheme: Scheme) -> Grid:
    """The grid with the least error in each group's own part of the output."""
    size = scheme.group_size
    blocks = torch.stack([hessian[at : at + size, at : at + size] for at in range(0, len(hessian), size)])

    def cost(errors: Tensor) -> Tensor:
        by_group = errors.transpose(0, 1)
        return (by_group @ blocks).mul_(by_group).sum(2).T

    return Grid.searched(weight, scheme, cost)
