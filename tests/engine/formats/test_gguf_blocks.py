"""Each of GGUF's types against the `gguf` library's own reading of the same bytes."""

import gguf
import numpy as np
import pytest
import torch

from upwell_engine.checkpoints.gguf.blocks import BLOCK_TYPES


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
