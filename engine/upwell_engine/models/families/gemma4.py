"""Gemma 4: wider heads in full layers, last layers that share KV pages, and an embedding for each layer."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from upwell_engine.errors import NotNative
from upwell_engine.kernels.interface import Batch, Mixture
from upwell_engine.kernels.quantization import Matrix, Quantized
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.experts import Experts, Router
from upwell_engine.models.families.gemma import GEMMA3, SandwichLayer
from upwell_engine.models.fields import common_fields
from upwell_engine.models.layers import Norm, SelfAttention
from upwell_engine.models.linear import ColumnParallelLinear, Width
from upwell_engine.models.part import Part, WeightLoader


def _cache_owner(config: Any, index: int) -> int:
    """A layer that shares reads the last layer of its type that does not."""
    owners, types = range(config.num_hidden_layers - config.num_kv_shared_layers), config.layer_types
    return index if index in owners else max(each for each in owners if types[each] == types[index])


def _has_layer_inputs(config: Any) -> bool:
    return bool(getattr(config, "hidden_size_per_layer_input", 0))


def _attention(model: Architecture, index: int) -> SelfAttention:
    query, key, value, output = (f"self_attn.{each}_proj" for each in "qkvo")
    norms = ("self_attn.q_norm", "self_attn.k_norm")
    if _cache_owner(model.config, index) != index:
        return SelfAttention(model, index, (query,), output, norms[:1], stores=False)
    if model.config.attention_k_eq_v and model.config.layer_types[index] == "full_attention":
        value = key
    return SelfAttention(model, index, (query, key, value), output, norms, norms_values=True)


class LayerInput(Part):
    """One layer's share of a table and a projection that are stored whole. Every rank has all of it."""

    def __init__(self, model: Architecture, index: int) -> None:
        self._model, self._size = model, model.config.hidden_size_per_layer_input
        self._first = index * self._size
        # The projection is divided by the root of the hidden size, which only the norm's epsilon feels.
        scaled = replace(model, norm_eps=model.norm_eps * model.hidden_size)
        self.norm = Norm(scaled, "per_layer_projection_norm", self._size)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader := replace(loader, prefix=""))
        model, size, kernels = self._model, self._size, self.kernels
        rows, width = model.config.vocab_size_per_layer_input, model.layers * size
        projection = _read_once(loader, "per_layer_model_projection", width, model.hidden_size)
        self._projection = kernels.pack_linear(loader.cast(projection.narrow(0, self._first, size)))
        piece = loader.piece("per_layer_model_projection", width, model.hidden_size)
        self._adapters = self.adapters.add([piece.narrow(0, self._first, size)])
        table = _read_once(loader, "embed_tokens_per_layer", rows, width)
        if isinstance(table, Quantized) and not table.can_split_inputs(size):
            table = table.dense()
        table = loader.cast(table.narrow(1, self._first, size))
        # These tables are half of a small model, so they are quantised as a tied head is.
        self._table = kernels.pack_embedding(table, kernels.pack_head(table))

    def __call__(self, embedded: Tensor, batch: Batch) -> Tensor:
        kernels = self.kernels
        looked_up = kernels.add_scale(kernels.embed(batch.ids, self._table), None, self._size**0.5)
        projected = kernels.linear(
            embedded, self._projection, self.adapters.at(self._adapters, batch.adapters)
        )
        return kernels.add_scale(self.norm.of(projected), looked_up, 0.5**0.5)


def _read_once(loader: WeightLoader, name: str, outputs: int, inputs: int) -> Matrix:
    if name not in loader.shared:
        loader.shared[name] = loader.matrix(name, outputs, inputs)
    matrix: Matrix = loader.shared[name]
    return matrix


class LayerInputGate(Part):
    """Lets the hidden state take what it wants of the layer's own input."""

    def __init__(self, model: Architecture, index: int) -> None:
        size, hidden = model.config.hidden_size_per_layer_input, model.hidden_size
        inner, outer = (Width(1, "per-layer input", width, replicable=True) for width in (size, hidden))
        self.input = LayerInput(model, index)
        self.gate = ColumnParallelLinear(("per_layer_input_gate",), [inner], hidden, False, model.activation)
        self.down = ColumnParallelLinear(("per_layer_projection",), [outer], size, False)
        self.norm = Norm(model, "post_per_layer_input_norm", hidden)

    def __call__(self, hidden: Tensor, own_input: Tensor) -> Tensor:
        return self.norm.of(self.down(self.kernels.join(self.gate(hidden), own_input, multiply=True)))


class RouterNorm(Norm):
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}.scale": (self._size,)}


class ExpertsBranch(Part):
    """It runs beside the dense MLP, from norms of its own."""

    def __init__(self, model: Architecture) -> None:
        config, hidden = model.config, model.hidden_size
        mixture = Mixture(config.num_experts, config.top_k_experts, model.activation)
        self.router_norm = RouterNorm(model, "router", gain=hidden**-0.5)
        self.router = Router({"router.proj": mixture.experts}, hidden)
        self.experts = Experts(
            "experts", mixture, hidden, config.moe_intermediate_size, scales="router.per_expert_scale"
        )
        self.before = Norm(model, "pre_feedforward_layernorm_2")
        self.after_dense, self.after = (Norm(model, f"post_feedforward_layernorm_{each}") for each in (1, 2))

    def __call__(self, hidden: Tensor, dense: Tensor) -> Tensor:
        sparse = self.experts(self.before.of(hidden), self.router(self.router_norm.of(hidden)))
        return self.kernels.add_scale(self.after_dense.of(dense), self.after.of(sparse))


class Gemma4Layer(SandwichLayer):
    def __init__(self, model: Architecture, index: int) -> None:
        super().__init__(model, index)
        self.cache_index = _cache_owner(model.config, index)
        self.experts = ExpertsBranch(model) if getattr(model.config, "enable_moe_block", False) else None
        self.gate = LayerInputGate(model, index) if _has_layer_inputs(model.config) else None

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._scalar = float(loader.read(f"{self.prefix}layer_scalar", 1))

    def feed_forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        dense, total = super().feed_forward(x, residual)
        # The sum that a norm gives may be of a wider type than the matrices take.
        return self.experts(self.kernels.add_scale(x, residual), dense) if self.experts else dense, total

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, pages: Tensor, embedded: Tensor
    ) -> tuple[Tensor, None]:
        x, residual = super().__call__(x, residual, batch, pages, embedded)
        if self.gate:
            residual = self.kernels.add_scale(x, residual)
            x = self.gate(residual, self.needed_rows(self.gate.input(embedded, batch), batch))
        return self.kernels.add_scale(x, residual, self._scalar), None


def _fields(config: Any) -> dict[str, Any]:
    if config.use_bidirectional_attention == "all":
        raise NotNative.option("use_bidirectional_attention", "all")
    if _has_layer_inputs(config) and config.vocab_size_per_layer_input < config.vocab_size:
        raise NotNative.option("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
    fields, layers = common_fields(config, "hidden_activation"), config.num_hidden_layers
    sharing = [index for index in range(layers) if _cache_owner(config, index) != index]
    for index in sharing if config.use_double_wide_mlp else ():
        own = fields["by_layer"].setdefault(index, {})
        own["mlp_size"] = 2 * own.get("mlp_size", fields["mlp_size"])
    return fields | {
        "attention_scales": (1.0,) * layers,
        "embedding_scale": config.hidden_size**0.5,
        "logit_softcap": config.final_logit_softcapping,
        "unused": tuple(f"layers.{index}.self_attn.{part}_" for index in sharing for part in "kv"),
    }


GEMMA4 = replace(
    GEMMA3,
    fields=_fields,
    block=Gemma4Layer,
    attention=_attention,
    options=(
        "final_logit_softcapping",
        "num_experts",
        "partial_rotary_factor",
        "use_bidirectional_attention",
    ),
)
FAMILIES = {"gemma4_text": GEMMA4, "gemma4_unified_text": GEMMA4}
