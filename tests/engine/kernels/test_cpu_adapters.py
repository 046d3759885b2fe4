import pytest
import torch

from tests.support.adapters import check_adapted_linear
from upwell_engine.kernels.adapters import Adapted, Lora, placed_together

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


@pytest.mark.parametrize("kind", ["plain", "outlier", "pissa"])
def test_int8_keeps_outliers_and_ranks_that_nearly_cancel(cpu, kind):
    kernels, generator = cpu(None, "int8"), torch.Generator().manual_seed(0)
    down, moved, up, x = (
        torch.randn(shape, generator=generator) for shape in [(4, 512), (4, 512), (48, 4), (6, 512)]
    )
    if kind == "outlier":
        down[:, 0], x[:, 0] = 200, 0
    if kind == "pissa":
        down, up = torch.cat([down + moved / 50, down]), torch.cat([up, -up], 1)
    table = kernels.new_adapter_table([48], 512, False)
    table.set(0, placed_together([table.pack([Lora(down, up, 2)])], kernels.new_adapter_memory)[0])
    table.entries.referents = [list(table.held[0])]
    adapted = Adapted(table, torch.zeros(6, dtype=torch.int32))
    got, expected = (
        kernels.linear(x, kernels.pack_linear(torch.zeros(48, 512)), adapted),
        2 * x @ down.T @ up.T,
    )
    assert got.dist(expected) < 0.02 * expected.norm()
    assert (len(table.held[0].down) == len(down)) == (kind == "plain")
