import pytest
import torch

from tests.support.adapters import check_adapted_linear
from upwell_engine.kernels.adapters import Adapted

LAYERS = [([64, 32, 32], False), ([21, 5, 9], False), ([40, 40], True), ([13, 13], True)]


@pytest.mark.parametrize(("sizes", "gated"), LAYERS)
@pytest.mark.parametrize(
    ("cache", "quantization", "form", "tolerance"),
    [
        (torch.float32, None, None, 1e-5),
        (None, None, None, 2e-3),
        (None, "int8", None, 0.08),
        (None, None, "Q4_K", 0.08),
    ],
)
def test_each_row_gets_its_adapter_and_the_same_bits_in_any_batch(
    cpu, sizes, gated, cache, quantization, form, tolerance
):
    kernels = cpu(cache, quantization)
    check_adapted_linear(kernels, sizes, gated, dtype=torch.float32, tolerance=tolerance, form=form)


@pytest.mark.parametrize(
    ("sizes", "slots", "cause"),
    [([8], [0, 256], "outside the table"), ([8], [0], "number of rows"), ([9], [0, 0], "another shape")],
)
def test_what_would_read_out_of_bounds_is_refused(cpu, sizes, slots, cause):
    kernels = cpu()
    adapted = Adapted(kernels.new_adapter_table(sizes, 4, False), torch.tensor(slots))
    with pytest.raises(ValueError, match=cause):
        kernels.linear(torch.ones(2, 4), kernels.pack_linear(torch.ones(8, 4)), adapted)
