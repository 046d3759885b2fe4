"""The forward pass of every family, on any kernels."""

from torch import Tensor

from upwell_engine.kernels.interface import Attention, Batch, Kernels, Packed
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.shards import split_model
from upwell_engine.models.weights import Joined, Weights
from upwell_engine.parallel.group import ALONE, Group


class Decoder:
    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        kernels: Kernels,
        context: int,
        pages: int,
        page_size: int,
        group: Group = ALONE,
    ) -> None:
        self._weights, self._kernels, self._group = weights, kernels, group
        self._vocab_size = model.vocab_size
        model = split_model(model, group.size)
        self._own_vocab_size = model.vocab_size
        self.cache = kernels.new_cache((model.layers, pages, 2, model.kv_heads, page_size, model.head_dim))
        rope = model.rope_table(context)
        if rope is not None:
            rope = rope.to(kernels.device)
        self._attention = [
            Attention(
                heads=model.heads,
                kv_heads=model.kv_heads,
                head_dim=model.head_dim,
                scale=model.attention_scales[index],
                window=model.windows[index],
                rope=rope,
                query_norm=layer.query_norm,
                key_norm=layer.key_norm,
                cache=self.cache[index],
            )
            for index, layer in enumerate(weights.layers)
        ]

    def forward(self, batch: Batch) -> Tensor:
        kernels, weights, group = self._kernels, self._weights, self._group
        x = self._embed(batch.ids)
        residual = None if weights.positions is None else kernels.embed(batch.positions, weights.positions)
        for layer, attention in zip(weights.layers, self._attention, strict=True):
            x, residual = kernels.add_norm(x, residual, layer.attention_norm)
            query = kernels.rope_and_store(self._spread(x, layer.qkv), attention, batch)
            x = kernels.attend(query, attention, batch)
            if layer is weights.layers[-1]:
                # Every K and V is written by now, so only the rows that give logits still matter.
                x = kernels.take_rows(x, batch.logit_rows)
                residual = kernels.take_rows(residual, batch.logit_rows)
            x = group.sum(kernels.linear(x, layer.attention_out))
            x, residual = kernels.add_norm(x, residual, layer.mlp_norm)
            x = group.sum(kernels.linear(self._spread(x, layer.mlp_in), layer.mlp_out))
        x, _ = kernels.add_norm(x, residual, weights.final_norm)
        return group.join_columns(kernels.linear(x, weights.head), self._vocab_size)

    def _spread(self, x: Tensor, weights: Packed) -> Tensor:
        if isinstance(weights, Joined):
            left, right = self._spread(x, weights.left), self._spread(x, weights.right)
            return self._kernels.join(left, right, weights.multiply)
        return self._kernels.linear(x, weights)

    def _embed(self, ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._kernels.embed(ids, self._weights.tokens)
        x = self._kernels.embed(ids % self._own_vocab_size, self._weights.tokens)
        elsewhere = ids // self._own_vocab_size != self._group.rank
        return self._group.sum(x.masked_fill_(elsewhere[:, None], 0))
