"""The `Model` of every family: embeddings, a stack of layers and an output head, on any kernels."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.errors import LoadError
from upwell_engine.kernels.interface import Batch, Shapes
from upwell_engine.kernels.quantization import Matrix, Quantized, stack
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.delta_net import GatedDeltaNet
from upwell_engine.models.experts import Router
from upwell_engine.models.layers import DecoderLayer, Norm, SelfAttention
from upwell_engine.models.linear import ColumnParallelLinear, Linear
from upwell_engine.models.part import Part, WeightLoader
from upwell_engine.models.vision.rows import ImageBatch

HEAD = "lm_head.weight"
BYTES_PER_WEIGHT = {None: 2, "fp8": 1, "int8": 1 + 2 / 64, "int4": 0.5 + 4 / 64}
# Tensor cores are much slower on a width that is not a multiple of this.
VOCABULARY_MULTIPLE = 16


class Embeddings(Part):
    """The tables of tokens and positions, and the output head. A rank keeps a run of the vocabulary."""

    def __init__(self, model: Architecture, ranks: int) -> None:
        self._model, self._tokens = model, f"{model.family.tokens}.weight"
        padded = -(-model.vocab_size // (ranks * VOCABULARY_MULTIPLE)) * VOCABULARY_MULTIPLE
        self.rows = padded if ranks > 1 else model.vocab_size

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tables, but not the head."""
        model = self._model
        rows = {model.family.tokens: model.vocab_size, model.family.positions: model.context}
        return {f"{name}.weight": (count, model.hidden_size) for name, count in rows.items() if name}

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        kernels, tied, shapes = self.kernels, self._model.tied_head, self.shapes()
        shape = shapes.pop(self._tokens)
        if tied and HEAD in loader.checkpoint:
            # As in transformers, a head that was saved with other values outranks the config.
            tied = torch.equal(*(loader.read(name, *shape).to(loader.dtype) for name in (HEAD, self._tokens)))
        table = self._own_rows(loader, self._tokens if tied else HEAD)
        self.head = kernels.pack_head(table, self._model.family.head_bears_int8)
        head = loader.piece(HEAD.removesuffix(".weight"), *shape).narrow(
            0, self.group.rank * self.rows, self.rows
        )
        self._adapters = self.adapters.add([head], padding=self.rows - len(head.rows))
        if not tied:
            del table
            table = self._own_rows(loader, self._tokens)
        self.tokens, self.positions = kernels.pack_embedding(table, self.head if tied else None), None
        for name, shape in shapes.items():
            self.positions = kernels.pack_embedding(loader.cast(loader.read(name, *shape)))

    def _own_rows(self, loader: WeightLoader, name: str) -> Matrix:
        rows, whole = self.rows, self._model.vocab_size
        start = min(self.group.rank * rows, whole)
        table = loader.checkpoint.matrix(name, whole, self._model.hidden_size)
        own = loader.cast(table.narrow(0, start, min(rows, whole - start)))
        if own.shape[0] == rows:
            return own
        return stack([own], rows) if isinstance(own, Quantized) else F.pad(own, (0, 0, 0, rows - len(own)))

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        if self.group.size == 1:
            x = self.kernels.embed(batch.ids, self.tokens)
        else:
            x = self.kernels.embed(batch.ids % self.rows, self.tokens)
            x = self.group.sum(x.masked_fill_((batch.ids // self.rows != self.group.rank)[:, None], 0))
        if (scale := self._model.embedding_scale * self._model.residual_scale) != 1:
            x = self.kernels.add_scale(x, None, scale)
        return x, None if self.positions is None else self.kernels.embed(batch.positions, self.positions)

    def logits(self, x: Tensor) -> Tensor:
        model, logits = self._model, self.kernels.linear(x, self.head, self.adapters.at(self._adapters))
        if model.logit_scale != 1 or model.logit_softcap:
            logits = self.kernels.add_scale(logits, None, model.logit_scale, model.logit_softcap)
        return self.group.join_columns(logits, model.vocab_size)


class Decoder(Part):
    path = "native"
    accelerates = True

    def __init__(self, model: Architecture, ranks: int = 1) -> None:
        self._model, self._ranks, self.context = model, ranks, model.context
        # The largest matrices load first, while there is the most room for their file and packed forms.
        self.embeddings = Embeddings(model, ranks)
        self.layers: list[DecoderLayer] = [model.family.block(model.at(i), i) for i in range(model.layers)]
        self.final_norm = Norm(model, model.family.final_norm)
        self._require_split()
        caching = [layer for index, layer in enumerate(self.layers) if layer.cache_index == index]
        self.cache_specs = [layer.attention.cache_spec(ranks) for layer in caching]
        columns = self.find(ColumnParallelLinear)
        self.kernel_shapes = Shapes(
            model.hidden_size,
            model.vocab_size,
            model.family.norms_have_bias,
            {(each.width(ranks), each.activation, each.gated) for each in columns if each.activation},
            {each.head_shape(ranks) for each in self.find(SelfAttention)},
            frozenset(each.delta_shape(ranks) for each in self.find(GatedDeltaNet)),
        )

    def _require_split(self) -> None:
        widths = dict.fromkeys(width for linear in self.find(Linear) for width in linear.widths)
        valid = [
            size for size in range(1, self._model.heads + 1) if all(each.splits(size) for each in widths)
        ]
        if self._ranks not in valid:
            listed = ", ".join(f"{each.count} {each.units}" for each in widths)
            raise LoadError(
                f"tensor_parallel_size {self._ranks} cannot split {listed}; "
                f"the valid sizes are {', '.join(map(str, valid))}"
            )

    def weight_bytes(self, quantization: str | None) -> tuple[int, int]:
        model = self._model
        weights = sum(each.width(self._ranks) * each.hidden_size for each in self.find(Linear))
        head = "int8" if quantization and model.family.head_bears_int8 else None
        per_row = (BYTES_PER_WEIGHT[head] + (0 if model.tied_head else 2)) * model.hidden_size
        routers = 2 * sum(each.size for each in self.find(Router))
        return int(weights * BYTES_PER_WEIGHT[quantization]), int(self.embeddings.rows * per_row) + routers

    def default_settings(self, on_cpu: bool) -> dict[str, int]:
        return {}

    def describe(self) -> None:
        return None

    def scale_cache(self, scales: Sequence[tuple[float, float]]) -> None:
        for layer in self.layers:
            layer.attention.cache_scales = scales[layer.cache_index]

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        self.adapters.slots = batch.adapters
        vision, scale = self._model.vision, self._model.residual_scale
        deeper: list[Tensor] = []
        if isinstance(batch, ImageBatch) and vision and vision.stand_in is not None:
            batch = replace(batch, ids=batch.ids.index_fill(0, batch.image_rows, vision.stand_in))
        embedded, residual = self.embeddings(batch)
        if isinstance(batch, ImageBatch):
            rows = batch.image_rows
            embedded[rows], *deeper = (
                (batch.image_values * scale).to(embedded.dtype).split(embedded.shape[1], 1)
            )
        x = embedded
        for index, layer in enumerate(self.layers):
            if 0 < index <= len(deeper):
                x[rows] += deeper[index - 1]
            x, residual = layer(x, residual, batch, cache[layer.cache_index], embedded)
        return self.embeddings.logits(self.final_norm(x, residual)[0])
