"""Carries calibration text through a model, pausing before each linear layer so that it can be changed.

stream = Stream(model, tokens)
for layer in model.layers("Pruning"):
    for stage in stream.through(layer):
        ...  # Change stage.weights in place. What follows sees the change.
"""

import copy
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModel

from upwell_export.compression.layers import Layer, LayeredModel, dense_parts

TOKENS_AT_ONCE = 1024


def matmul_dtype() -> torch.dtype:
    """bfloat16 is several times as fast as float32 on processors that have it, and far slower elsewhere."""
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def mean_product(left: Tensor, right: Tensor, shares: Tensor | None = None) -> Tensor:
    """leftᵀ right over the number of rows, in float32. Summing in pieces averages bfloat16's rounding out.

    `shares` is [rows, 1], and scales the rows of both.
    """
    total = torch.zeros(left.shape[1], right.shape[1])
    for start in range(0, len(left), TOKENS_AT_ONCE):
        rows = slice(start, start + TOKENS_AT_ONCE)
        ours, theirs = (each[rows] if shares is None else each[rows] * shares[rows] for each in (left, right))
        total += ours.T.to(theirs.dtype) @ theirs
    return total.div_(len(left))


def mean_square(x: Tensor, shares: Tensor | None = None) -> Tensor:
    """`mean_product` of x and itself. That is symmetric, so only the bands above the diagonal are summed."""
    size = x.shape[1]
    total, width = torch.zeros(size, size), max(128, size // 8)
    bands = [slice(start, start + width) for start in range(0, size, width)]
    for start in range(0, len(x), TOKENS_AT_ONCE):
        rows = slice(start, start + TOKENS_AT_ONCE)
        piece = x[rows] if shares is None else x[rows] * shares[rows]
        for band in bands:
            total[band, band.start :].add_(piece[:, band].T @ piece[:, band.start :])
    for band in bands:
        total[band.stop :, band] = total[band, band.stop :].T
    return total.div_(len(x))


@dataclass(frozen=True)
class Stage:
    """Linear layers that read the same input: qkv, attention's output, the MLP's input or its output."""

    weights: dict[str, Tensor]
    """The layer's own [outputs, inputs] matrices, by names such as `mlp.up_proj`."""
    inputs: Tensor  # [tokens, inputs]

    def hessian(self) -> Tensor:
        """The mean of x xᵀ."""
        return mean_square(self.inputs)

    def input_norms(self) -> Tensor:
        """Each input's root mean square."""
        squares = [piece.float().square().sum(0) for piece in self.inputs.split(TOKENS_AT_ONCE)]
        return (torch.stack(squares).sum(0) / len(self.inputs)).sqrt()


class _Reached(Exception):
    """Ends a layer's forward pass once a hook has what it came for."""


class Stream:
    """The residual stream of transformers' own model, which is given one layer's weights at a time."""

    @torch.no_grad()
    def __init__(self, model: LayeredModel, tokens: Tensor) -> None:
        """`tokens` is [samples, length]."""
        family, self._dtype = model.architecture.family, matmul_dtype()
        network = _without_weights(model.architecture.config)
        tables = {name.removeprefix(family.root): each for name, each in model.outside_layers().items()}
        network.load_state_dict(tables, strict=False, assign=True)
        self.final_norm = network.get_submodule(family.final_norm).float()
        layers = [network.get_submodule(each.prefix.rstrip(".")) for each in model.parts.layers]
        self._layers = copy.deepcopy(layers)
        self._states = states = torch.empty(*tokens.shape, model.architecture.hidden_size)
        self.hidden = states.flatten(0, 1)
        """So far, in float32: [tokens, hidden size]. It changes in place."""

        # With its layers left out, the model gives the embeddings, and each layer's mask and positions.
        arguments: dict[int, Any] = {}
        self._arguments = arguments

        def note(index: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            arguments[index] = args, kwargs
            return x

        for index, layer in enumerate(layers):
            layer.forward = partial(note, index)
        for module in network.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(lambda _module, _ids, rows: rows.float())
        network.set_submodule(family.final_norm, nn.Identity())
        for state, sample in zip(states, tokens, strict=True):
            state.copy_(network(sample[None], use_cache=False)[0][0])

    def advance(self, layer: Layer) -> None:
        """Makes `hidden` the layer's output."""
        self._run(layer.index, self._module(layer), self._states)

    def through(self, layer: Layer) -> Iterator[Stage]:
        """Yields the layer's four stages. Once it is exhausted, `hidden` is the layer's output."""
        module, (attention, mlp) = self._module(layer), dense_parts(layer.parts)

        def stage(names: tuple[str, ...]) -> Stage:
            weights = {name: layer.tensors[f"{name}.weight"] for name in names}
            inputs = torch.empty(*self._states.shape[:2], weights[names[0]].shape[1], dtype=self._dtype)
            self._run(layer.index, module, inputs, until=names[0])
            return Stage(weights, inputs.flatten(0, 1))

        def finish(last: str, inputs: Tensor, wrap: Any, until: str | None = None) -> None:
            """Runs a part from its last linear layer on, into `hidden`. After that it adds nothing."""
            part, linear = module.get_submodule(last.rpartition(".")[0]), module.get_submodule(last)
            pieces = iter(self._pieces(inputs.unflatten(0, self._states.shape[:2])))
            part.forward = lambda *_, **__: wrap(linear(next(pieces)))
            self._run(layer.index, module, self._states, until)
            part.forward = lambda *_, **__: wrap(torch.zeros(()))

        yield stage(attention.qkv.names)
        yield (mixed := stage(attention.output.names))
        # transformers' attention returns its weights too.
        finish(attention.output.name, mixed.inputs, lambda x: (x, None), until=layer.parts.mlp_norm.name)
        del mixed
        yield stage(mlp.up.names)
        yield (activated := stage(mlp.down.names))
        finish(mlp.down.name, activated.inputs, lambda x: x)

    def _pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(max(1, TOKENS_AT_ONCE // x.shape[1]))

    def _module(self, layer: Layer) -> Any:
        """It shares the layer's tensors, and so sees changes to them."""
        module, skipped = copy.deepcopy(self._layers[layer.index]), len(layer.prefix)
        tensors = {name[skipped:]: tensor for name, tensor in layer.stored(torch.float32).items()}
        module.load_state_dict(tensors, assign=True)
        return module

    @torch.no_grad()
    def _run(self, index: int, module: Any, results: Tensor, until: str | None = None) -> None:
        """Fills `results` with the layer's output, or with the input of its submodule `until`."""

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            result.copy_(inputs[0])
            raise _Reached

        args, kwargs = self._arguments[index]
        with (
            module.get_submodule(until).register_forward_pre_hook(stop) if until else nullcontext(),
            torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16),
        ):
            for piece, result in zip(self._pieces(self._states), self._pieces(results), strict=True):
                with suppress(_Reached):
                    result.copy_(module(piece, *args, **kwargs))


def _without_weights(config: Any) -> Any:
    """Unlike a model that is made on the meta device, it keeps its buffers, such as rope's frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    config = copy.deepcopy(config)
    config.pad_token_id = None  # Some checkpoints' lies outside their vocabulary.
    with register_module_parameter_registration_hook(to_meta):
        return AutoModel.from_config(config, dtype=torch.float32, attn_implementation="sdpa").eval()
