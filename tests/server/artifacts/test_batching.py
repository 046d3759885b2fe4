import json

import numpy as np
import pytest
import torch

from tests.export import sources
from tests.export.sources import write_encoder
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_export import export
from upwell_server.artifacts.batching import Batcher
from upwell_server.artifacts.manifest import read_manifest
from upwell_server.artifacts.runtimes import load_runtime, move_traced_constants


class Runner:
    """The real runtime behind a Batcher, with a record of the shapes that it ran."""

    def __init__(self, model, repository, **options):
        self.folder = export(model, name="model", repository=repository, **options).artifact.parent
        self.network = read_manifest(self.folder)
        runtime = load_runtime(self.network, self.folder, gpu=None)
        run = runtime.run

        def record(inputs, *rest):
            self.shapes.append(inputs[self.network.inputs[0].name].shape)
            return run(inputs, *rest)

        runtime.run = record
        self.batcher = Batcher(self.network, runtime)

    def __call__(self, *requests):
        self.shapes = []
        return self.batcher.answer(list(requests), {tensor.name for tensor in self.network.outputs})

    def assert_same_as_alone(self, requests, runs):
        together = self(*requests)
        assert sorted(self.shapes) == runs
        for request, answer in zip(requests, together, strict=True):
            for name, alone in self(request)[0].items():
                torch.testing.assert_close(answer[name], alone, atol=1e-4, rtol=0)


def tokens(*shape):
    return {"input_ids": np.random.default_rng(shape).integers(3, 50, shape)}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    write_encoder(folder / "source")
    return Runner(folder / "source", folder / "repository", method="trace")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory, tiny_llama):
    return Runner(tiny_llama, tmp_path_factory.mktemp("decoder"))


def test_similar_lengths_share_a_run_and_distant_ones_do_not(encoder):
    requests = [tokens(1, 5), tokens(1, 90), tokens(2, 7), tokens(1, 88), tokens(1, 6)]
    encoder.assert_same_as_alone(requests, runs=[(2, 90), (4, 7)])


def test_filler_is_not_computed(encoder):
    request = tokens(2, 90) | {"attention_mask": np.ones((2, 90), np.int64)}
    request["attention_mask"][0, 4:] = -1
    (answer,) = encoder(request)
    assert sorted(encoder.shapes) == [(1, 4), (1, 90)]
    (short,) = encoder({"input_ids": request["input_ids"][:1, :4]})
    np.testing.assert_allclose(answer["embedding"][:1], short["embedding"], atol=1e-5)


def test_a_text_whose_attention_would_exhaust_the_memory_fails_alone(encoder, monkeypatch):
    monkeypatch.setattr(encoder.batcher, "_memory", 2**20)
    long, short = encoder(tokens(1, 150), tokens(1, 80))
    assert "attention over 1 x 150 tokens" in str(long)
    assert short["embedding"].shape == (1, 32)


def test_a_decoder_batches_requests_with_equal_pasts(decoder):
    (first,) = decoder(tokens(1, 4))
    past = {name.replace("present", "past_key_values"): first[name] for name in first if name != "logits"}
    requests = [tokens(1, 3), tokens(1, 1) | past, tokens(1, 5), tokens(1, 2) | past]
    decoder.assert_same_as_alone(requests, runs=[(2, 2), (2, 5)])
    (partial,) = decoder(tokens(1, 1) | dict(list(past.items())[:3]))
    assert str(partial) == "past_key_values.1.value is missing"
    (short,) = decoder(tokens(1, 1) | past | {"attention_mask": np.ones((1, 1), np.int64)})
    assert str(short) == "attention_mask must cover past_length + length = 5 tokens, not 1"


def test_a_model_without_a_mask_is_never_padded(tmp_path):
    runner = Runner("examples/text_encoder/model.py:build", tmp_path)
    requests = [
        {"input_ids": tokens(rows, length)["input_ids"] % 30} for rows, length in [(1, 5), (1, 6), (2, 5)]
    ]
    runner.assert_same_as_alone(requests, runs=[(1, 6), (3, 5)])


class IgnoresItsMask(torch.nn.Module):
    def forward(self, input_ids, attention_mask):
        return input_ids.float().mean(dim=1, keepdim=True)


def test_a_mask_that_does_not_work_is_not_trusted(tmp_path):
    example = tokens(2, 5) | {"attention_mask": np.ones((2, 5), np.int64)}
    runner = Runner(IgnoresItsMask(), tmp_path, example_inputs=example)
    runner.assert_same_as_alone([tokens(1, 5), tokens(1, 6)], runs=[(1, 5), (1, 6)])


class Strided(torch.nn.Module):
    def forward(self, input_ids, attention_mask):
        return (input_ids * attention_mask)[:, ::8]


def test_an_output_that_could_not_be_cut_back_is_never_padded(tmp_path):
    example = tokens(2, 10) | {"attention_mask": np.ones((2, 10), np.int64)}
    runner = Runner(Strided(), tmp_path, example_inputs=example)
    runner.assert_same_as_alone([tokens(1, 8), tokens(1, 9)], runs=[(1, 8), (1, 9)])


class Gated(torch.nn.Module):
    def forward(self, x, attention_mask):
        return x * attention_mask.sum(dim=1, keepdim=True)


def test_a_mask_is_required_where_no_other_input_gives_its_length(tmp_path):
    rows = np.ones((2, 3), np.float32)
    example = {"x": rows, "attention_mask": np.ones((2, 5), np.int64)}
    runner = Runner(Gated(), tmp_path, example_inputs=example)
    assert [tensor.default for tensor in runner.network.inputs] == [None, None]


def test_dynamic_int8_never_takes_its_scale_from_another_row(tmp_path):
    rows = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)
    model = sources.seeded(lambda: torch.nn.Linear(64, 64))
    runner = Runner(model, tmp_path, example_inputs=rows, quantize="dynamic")
    rows[1] *= 1e6
    together, first, second = runner({"input": rows}, {"input": rows[:1]}, {"input": rows[1:]})
    assert together["output"].tolist() == first["output"].tolist() + second["output"].tolist()


def test_under_dynamic_int8_a_text_gets_one_vector_whatever_is_beside_it(tmp_path):
    write_encoder(tmp_path / "source")
    runner = Runner(tmp_path / "source", tmp_path / "repository", quantize="dynamic", method="trace")
    ids = tokens(3, 20)["input_ids"]
    (alone,) = runner({"input_ids": ids[:1, :9]})
    for padding in (0, -1):
        mask = np.ones_like(ids)
        mask[0, 9:] = mask[:, 15:] = padding
        (beside,) = runner({"input_ids": ids, "attention_mask": mask})
        assert beside["embedding"][0].tolist() == alone["embedding"][0].tolist()
        assert beside["last_hidden_state"].shape == (3, 20, 32)
    (equal,) = runner({"input_ids": ids[:, :9]})
    assert equal["embedding"][0].tolist() == alone["embedding"][0].tolist()

    stored = json.loads((runner.folder / "upwell.json").read_text())
    del stored["row_by_row"]
    (runner.folder / "upwell.json").write_text(json.dumps(stored | {"format_version": 1}))
    assert read_manifest(runner.folder).row_by_row


def test_rows_that_affect_each_other_are_never_joined(tmp_path):
    rows = np.arange(6, dtype=np.float32).reshape(3, 2)
    runner = Runner(sources.Centred(), tmp_path, example_inputs=rows)
    runner.assert_same_as_alone([{"x": rows}, {"x": rows[:2] * 9}], runs=[(2, 2), (3, 2)])


def test_an_input_that_breaks_the_model_fails_alone(tmp_path):
    runner = Runner(
        sources.PackedLstm(), tmp_path, format="torchscript", example_inputs=sources.PACKED_EXAMPLE
    )
    ids = tokens(1, 4)["input_ids"]
    good, bad = runner(*({"tokens": ids, "lengths": np.array([[length]])} for length in (3, 0)))
    assert good["output"].shape == (1, 16)
    assert isinstance(bad, InvalidArgument)
    assert "greater than 0" in str(bad)


class Counts(torch.nn.Module):
    def forward(self, x):
        return x + torch.arange(x.shape[1], device=x.device)


def test_a_trace_follows_its_weights_to_another_device():
    traced = torch.jit.trace(torch.nn.Sequential(Counts()), torch.ones(2, 3), check_trace=False)
    move_traced_constants(traced, "meta")
    assert traced(torch.ones(2, 5, device="meta")).device.type == "meta"


def test_a_gpu_provider_is_not_quietly_replaced(encoder):
    network = read_manifest(encoder.folder)
    network.provider = "tensorrt"
    with pytest.raises(LoadError, match="asks for tensorrt"):
        load_runtime(network, encoder.folder, gpu=None)


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "upwell.json").write_text(json.dumps({"format_version": 3, "role": "unheard of"}))
    with pytest.raises(LoadError, match="format version 3"):
        read_manifest(tmp_path)
