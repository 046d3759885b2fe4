"""Writes a GGUF file of Q4_0 or Q8_0 matrices, named and ordered as llama.cpp expects."""

from pathlib import Path

import gguf
import torch
from torch import Tensor

from upwell_engine.models.architecture import Architecture
from upwell_export.compression.layers import Layer, LayeredModel
from upwell_export.errors import ExportError
from upwell_export.quantize.gguf_vocabulary import add_vocabulary
from upwell_export.quantize.grid import Rounded, Scheme, round_to_nearest

BLOCK_SIZE = 32
ROWS_AT_ONCE = 4096
TYPES = {4: gguf.GGMLQuantizationType.Q4_0, 8: gguf.GGMLQuantizationType.Q8_0}
FILE_TYPES = {4: gguf.LlamaFileType.MOSTLY_Q4_0, 8: gguf.LlamaFileType.MOSTLY_Q8_0}
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
# What llama.cpp assumes of YaRN, whatever a file says.
YARN_DEFAULTS = {
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
}


class GgufWriter:
    def __init__(self, path: Path, model: LayeredModel, scheme: Scheme, name: str) -> None:
        """Describes the model at once, so that one that GGUF cannot describe is refused before any work."""
        self._model, self._bits = model, scheme.bits
        self.format = f"GGUF {TYPES[scheme.bits].name}"
        self.notes: list[str] = []
        if model.architecture.name not in ARCHITECTURES:
            raise _undescribable(f"the model type {model.architecture.name}")
        self._kind = ARCHITECTURES[model.architecture.name]
        self._names = gguf.get_tensor_name_map(self._kind, model.architecture.layers)
        self._file = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._kind])
        self._file.add_name(name)
        self._file.add_file_type(FILE_TYPES[scheme.bits])
        self._file.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _refuse_variants(model.architecture)
        self._add_sizes()
        if rope := model.architecture.ropes[0]:
            self._add_rope(rope.frequencies)
        add_vocabulary(self._file, model)

    def add(self, layer: Layer, rounded: dict[str, Rounded]) -> int:
        """Returns the bytes that stand for the layer's matrices."""
        stored = 0
        for name, tensor in layer.tensors.items():
            module = name.rpartition(".")[0]
            if tensor.dim() == 2:
                tensor = _blocks(rounded[module], self._bits)
                stored += tensor.nbytes
            if self._kind == gguf.MODEL_ARCH.LLAMA and module in layer.parts.attention.qkv.names[:2]:
                # Hugging Face's rope pairs a head's two halves, and llama.cpp's pairs neighbours.
                halves = tensor.unflatten(0, (-1, 2, layer.architecture.head_dim // 2))
                tensor = halves.transpose(1, 2).flatten(0, 2)
            self._add_tensor(layer.prefix + name, tensor, self._bits)
        return stored

    def finish(self, algorithm: str) -> None:
        self._file.add_string("upwell.algorithm", algorithm)
        family, eight_bits = self._model.architecture.family, Scheme(8, BLOCK_SIZE, symmetric=True)
        for name, tensor in self._model.outside_layers().items():
            if tensor.dim() == 1 or name == f"{family.root}{family.positions}.weight":
                self._add_tensor(name, tensor.float(), 8)
            else:
                pieces = (round_to_nearest(rows.float(), eight_bits) for rows in tensor.split(ROWS_AT_ONCE))
                self._add_tensor(name, torch.cat([_blocks(piece, 8) for piece in pieces]), 8)
        try:
            self._file.write_header_to_file()
            self._file.write_kv_data_to_file()
            self._file.write_tensors_to_file()
        finally:
            self._file.close()

    def _add_tensor(self, name: str, tensor: Tensor, bits: int) -> None:
        """`tensor` is float32, or the bytes of blocks of `bits`."""
        renamed = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert renamed, name
        kind = TYPES[bits] if tensor.dtype == torch.uint8 else None
        self._file.add_tensor(renamed, tensor.contiguous().numpy(), raw_dtype=kind)

    def _add_sizes(self) -> None:
        file, model = self._file, self._model.architecture
        context = min(model.context, *(window or model.context for window in model.windows))
        if context < model.context:
            self.notes.append(
                f"llama.cpp has no sliding window for this family, so the file's context is the window's "
                f"{context} tokens, not {model.context}."
            )
        file.add_context_length(context)
        file.add_vocab_size(model.vocab_size)
        file.add_block_count(model.layers)
        file.add_embedding_length(model.hidden_size)
        file.add_feed_forward_length(model.mlp_size)
        file.add_head_count(model.heads)
        file.add_head_count_kv(model.kv_heads)
        file.add_key_length(model.head_dim)
        file.add_value_length(model.head_dim)
        add_eps = file.add_layer_norm_eps if model.family.norms_have_bias else file.add_layer_norm_rms_eps
        add_eps(model.norm_eps)

    def _add_rope(self, frequencies: Tensor) -> None:
        file, model = self._file, self._model.architecture
        rope = model.config.rope_parameters
        kind, base = rope["rope_type"], float(rope["rope_theta"])
        file.add_rope_dimension_count(model.head_dim)
        file.add_rope_freq_base(base)
        if kind == "llama3" and self._kind == gguf.MODEL_ARCH.LLAMA:
            unscaled = base ** -(torch.arange(0, model.head_dim, 2) / model.head_dim)
            file.add_tensor("rope_freqs.weight", (unscaled / frequencies).numpy())
        elif kind in ("linear", "yarn") and rope.get("factor"):
            file.add_rope_scaling_type(gguf.RopeScalingType(kind))
            file.add_rope_scaling_factor(float(rope["factor"]))
        elif kind != "default":
            raise _undescribable(f"this {model.name} model's {kind} rope")
        if kind == "yarn":
            file.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
            for option, assumed in YARN_DEFAULTS.items():
                if rope.get(option) not in (None, assumed):
                    raise _undescribable(f"YaRN with {option} {rope[option]}")


def _undescribable(what: str) -> ExportError:
    return ExportError(f"llama.cpp cannot run {what} from a GGUF file. Write a folder instead.")


def _refuse_variants(model: Architecture) -> None:
    """GGUF has no keys for these, so llama.cpp would run another model or none."""
    if model.activation != ("gelu_tanh" if model.name == "gpt2" else "silu"):
        raise _undescribable(f"a {model.name} model with the activation {model.activation}")
    if set(model.attention_scales) != {model.head_dim**-0.5}:
        raise _undescribable("attention that is scaled by other than the head size's root")
    if model.name == "qwen3" and model.attention_out_bias:
        raise _undescribable("a qwen3 model with attention_bias")
    if model.name == "qwen2" and model.heads * model.head_dim != model.hidden_size:
        raise _undescribable(f"a qwen2 model with a head_dim of its own, {model.head_dim},")


def _blocks(matrix: Rounded, bits: int) -> Tensor:
    """A row of bytes for each output. A block is a float16 scale and then its 32 codes."""
    codes = matrix.codes.unflatten(1, (-1, BLOCK_SIZE))
    # Q4_0 puts a block's second half in the high nibbles. Q8_0's codes are signed.
    packed = codes[..., :16] | codes[..., 16:] << 4 if bits == 4 else codes ^ 128
    scales = matrix.scales.contiguous().view(torch.uint8).unflatten(1, (-1, 2))
    return torch.cat([scales, packed], dim=2).flatten(1)
