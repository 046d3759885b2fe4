"""Which build is chosen, and what only AMX and Arm need checked."""

import errno
import importlib.util
import itertools
import logging
import platform
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from tests.engine.kernels.batches import Paging
from tests.engine.kernels.foreign_builds import ARM_CORES, Emulated, compiled, foreign_library
from tests.support.checkpoints import SMOLLM, load_reference
from tests.support.models import loaded
from upwell_engine.kernels.cpu import CpuKernels, calls, kernels, library
from upwell_engine.loading import Source

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="imitates others on x86-64")


def pretend(monkeypatch, instruction_sets, denial=0, is_amd=False):
    """A processor with so many instruction sets, whose builds cannot run."""
    native = SimpleNamespace(
        upwell_has_threads=lambda: True,
        upwell_instruction_sets=lambda: instruction_sets,
        upwell_has_quick_bfloat_dot=lambda: is_amd,
        upwell_request_tiles=lambda: denial,
    )
    monkeypatch.setattr(library, "_load", lambda name: SimpleNamespace(name=name, native=native))


@pytest.mark.parametrize(
    ("instruction_sets", "denial", "asked", "chosen", "warning"),
    [
        (3, 0, "", "avx512bw", None),
        (6, 0, "", "avx512", None),
        (6, 0, "avx2", "avx2", None),
        (6, 0, "amx", "amx", None),
        (6, errno.EPERM, "amx", "avx512", "the system denies it: Operation not permitted"),
        (4, 0, "amx", "avx512", "this processor has no AMX"),
    ],
)
def test_the_choice_of_a_build(monkeypatch, caplog, instruction_sets, denial, asked, chosen, warning):
    pretend(monkeypatch, instruction_sets, denial)
    monkeypatch.setenv(library.LIMIT_VARIABLE, asked)
    with caplog.at_level(logging.WARNING):
        assert library.load_library().name == chosen
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("is_amd", "asked", "chosen"),
    [
        (True, "", "avx512bf16"),
        (True, "avx512", "avx512"),
        (False, "", "avx512"),
        (False, *["avx512bf16"] * 2),
    ],
)
def test_bfloat16_dot_products_are_the_default_only_where_they_are_quick(monkeypatch, is_amd, asked, chosen):
    pretend(monkeypatch, 5, is_amd=is_amd)
    monkeypatch.setenv(library.LIMIT_VARIABLE, asked)
    assert library.load_library().name == chosen


def test_the_count_of_instruction_sets_agrees_with_the_system():
    with open("/proc/cpuinfo") as lines:
        flags = next(line for line in lines if line.startswith("flags")).split()
    expected = 1 + sum(
        flag in flags for flag in ("avx2", "avx512bw", "avx512_vnni", "avx512_bf16", "amx_int8")
    )
    assert library.load_library("portable").native.upwell_instruction_sets() == expected


def test_the_real_amx_build_has_the_operands_that_its_model_assumes():
    path = importlib.util.find_spec("upwell_engine.kernels.cpu._amx").origin
    listing = subprocess.check_output(["objdump", "--disassemble", "-M", "intel", path], text=True)
    operands = ["tmm0,tmm4,tmm6", "tmm1,tmm4,tmm7", "tmm2,tmm5,tmm6", "tmm3,tmm5,tmm7"]
    assert set(re.findall(r"\b(tdp\w+) +(\S+)", listing)) == set(
        itertools.product(["tdpbsud", "tdpbf16ps"], operands)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "core"), ARM_CORES.items())
def test_an_arm_core_gets_the_build_that_it_can_run(builds, name, core):
    portable = Emulated("portable", compiled(builds, "portable"), core)
    assert ["portable", *library.BUILDS["aarch64"]][int(portable.ask("upwell_instruction_sets")) - 1] == name
    on_arm, x = CpuKernels(quantization="int8", library=portable), torch.randn(9, 200)
    here = CpuKernels(quantization="int8", library=library.load_library("portable"))
    assert torch.equal(*(each.linear(x, each.pack_linear(x)) for each in (on_arm, here)))


class Skewed(library.Library):
    """Doubles what one kind of call gives."""

    def run(self, call_list):
        super().run(call_list)
        for call in call_list.referents:
            if isinstance(call, self.kind):
                call.referents["y"].mul_(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "difference"),
    [((), None), (calls.Linear, "int8"), (calls.LinearGrouped, "8-bit groups"), (calls.Attend, "attention")],
)
def test_amx_is_used_only_if_it_agrees_with_the_vector_build(builds, monkeypatch, caplog, kind, difference):
    amx, vectors = Skewed("amx", foreign_library(builds, "amx").native), foreign_library(builds, "vnni")
    amx.kind = kind
    monkeypatch.setattr(kernels, "load_library", lambda ceiling=None: vectors if ceiling else amx)
    assert CpuKernels().name == ("vnni" if difference else "amx")
    assert difference in caplog.text if difference else not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["modelled amx", "avx512bf16"], indirect=True)
def test_rounding_builds_keep_the_documented_accuracy_on_real_weights(cpu):
    network, tokenizer = load_reference(SMOLLM)
    ids = tokenizer("The lighthouse keeper wrote down the weather each night, and the ships that passed.")
    ids, paging = ids["input_ids"], Paging([32], 16)
    with torch.no_grad():
        exact = network(torch.tensor([ids])).logits[0].log_softmax(-1)
        rounded = network.bfloat16()(torch.tensor([ids])).logits[0].float().log_softmax(-1)

    def error(cache_dtype):
        build = cpu(cache_dtype)
        model = loaded(Source.open(SMOLLM), kernels=build, dtype=torch.bfloat16)
        cache = [build.new_cache((paging.pages, *spec.page_shape(16))) for spec in model.cache_specs]
        return (model.forward(paging.batch([(0, 0, len(ids))], [ids]), cache).log_softmax(-1) - exact).abs()

    assert error(torch.float32).max() < 1e-3
    assert error(None).mean() < (rounded - exact).abs().mean()
