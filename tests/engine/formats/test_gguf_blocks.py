"""Each of GGUF's types against the `gguf` library's own reading of the same bytes."""

import gguf
import numpy as np
import pytest
import torch

from upwell_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from upwell_engine.checkpoints.gguf.checkpoint import with_inputs_in_order


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_bytes_give_exactly_the_librarys_weights(name):
    kind = gguf.GGMLQuantizationType[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.default_rng(0).integers(0, 256, (40, 3, size), np.uint8)
    matrix = BLOCK_TYPES[name][0](torch.from_numpy(stored))
    matrix.check()
    with np.errstate(invalid="ignore", over="ignore"):
        expected = gguf.dequantize(stored.reshape(40, -1), kind)
    finite = np.isfinite(expected)
    assert matrix.shape == (40, 3 * block)
    assert finite.mean() > 0.8
    assert np.array_equal(matrix.dense().numpy()[finite], expected[finite])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_heads_of_half_a_block_are_moved_without_rounding(name):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    stored = np.random.default_rng(0).integers(0, 120, (8, 512 // block, size), np.uint8)
    matrix, order = BLOCK_TYPES[name][0](torch.from_numpy(stored)), [0, 2, 1, 3]
    moved = with_inputs_in_order(matrix, order)
    moved.check()
    assert torch.equal(moved.dense(), matrix.dense().view(8, 4, 128)[:, order].flatten(1))
