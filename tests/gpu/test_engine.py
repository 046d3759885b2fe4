"""The whole engine on the GPU's kernels, with graphs and a step in flight, against transformers."""

import itertools
import threading
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.gpu.stand_in import Capturable
from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from tests.support.foreign import copy_fixture, error_against_maker
from upwell_engine import SamplingParams
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.kernels.gpu import attention, graphs, kernels, rowwise, self_check
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.interface import BatchLimits
from upwell_engine.loading import load_engine
from upwell_engine.parallel.group import ALONE
from upwell_engine.request import Request
from upwell_engine.runtime.devices import place_on_cpu, place_on_gpu
from upwell_engine.runtime.memory import MemoryBudget
from upwell_engine.runtime.runner import Runner
from upwell_engine.sampling.sampler import SampledTokens
from upwell_engine.settings import EngineSettings

PROMPTS = [list(range(3, 22)), [40], [9, 8, 7]]
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
SMALL = {"max_model_len": 32, "max_num_seqs": 3, "max_num_batched_tokens": 12, "dtype": "float16"}
# In float16 a token may win if the reference puts it this near the best.
NEAR_TIE = 0.02
MIB = 2**20


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    written = {}

    def of_family(family="llama"):
        if family not in written:
            shape = (
                {"n_head": 2} if family == "gpt2" else {"num_attention_heads": 2, "num_key_value_heads": 1}
            )
            window = {"sliding_window": 6} if family in ("mistral", "gemma2", "gemma4_text") else {}
            if family == "gemma4_text":
                types = ["sliding_attention", "full_attention", "full_attention"]
                shape |= {"num_hidden_layers": 3, "layer_types": types, "num_kv_shared_layers": 1}
            written[family] = write_tiny_checkpoint(
                tmp_path_factory.mktemp(family), family, **shape, **window
            )
        return written[family]

    return of_family


@pytest.fixture
def start(gpu, checkpoint, monkeypatch):
    def start_engine(family="llama", checks=tuple(self_check.CASES), **settings):
        """The interpreter is slow, so most tests name only the self-checks that they are about."""
        monkeypatch.setattr(self_check, "CASES", {part: cases[part] for part in checks})
        return load_engine(EngineSettings(model=checkpoint(family), **SMALL | settings))

    cases = self_check.CASES
    return start_engine


def generate(engine, prompts=PROMPTS, params=GREEDY):
    """Each prompt's deltas. The engine steps on another thread than the one that loaded it."""
    deltas = []
    for index, prompt in enumerate(prompts):
        engine.submit(Request(str(index), prompt, params))

    def run():
        while engine.wait(0):
            deltas.extend(engine.step())

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert sum(delta.last for delta in deltas) == len(prompts)
    return [[delta for delta in deltas if delta.request_id == str(index)] for index in range(len(prompts))]


def tokens_of(deltas):
    return [token for delta in deltas for token in delta.token_ids]


def reference_logprobs(folder, tokens):
    with torch.no_grad():
        return load_reference(folder)[0](torch.tensor([tokens])).logits[0].log_softmax(1)


def assert_gives_the_reference_tokens(engine, folder, prompts=PROMPTS, near_tie=NEAR_TIE):
    for prompt, deltas in zip(prompts, generate(engine, prompts), strict=True):
        tokens = tokens_of(deltas)
        logprobs = reference_logprobs(folder, prompt + tokens)[len(prompt) - 1 : -1]
        assert len(tokens) == GREEDY.max_tokens
        assert (logprobs.amax(1) - logprobs[range(len(tokens)), tokens]).max() <= near_tie


def test_a_quantised_checkpoint_runs_and_has_each_of_its_forms_checked(gpu, tmp_path, monkeypatch):
    checked = []

    def check_matrix(fast, matrix):
        self_check.check_matrix(fast, matrix)
        checked.append((matrix.bits, dict(fast.fallbacks.reasons)))

    monkeypatch.setattr(self_check, "CASES", {})
    monkeypatch.setattr(kernels, "check_matrix", check_matrix)
    name = "llm-compressor-packed"
    assert (
        error_against_maker(name, copy_fixture(name, tmp_path), dtype="float16", enforce_eager=True) < 0.005
    )
    assert sorted(checked) == [(4, {}), (4, {}), (8, {})]


def test_a_default_start_passes_its_self_check_and_gives_the_reference_tokens(start, checkpoint, monkeypatch):
    engine = start()
    assert (engine.info.kernels, engine.info.fallbacks, engine.info.warnings) == ("triton", [], [])
    steps, fill = [], graphs.StaticBatch.fill
    monkeypatch.setattr(
        graphs.StaticBatch,
        "fill",
        lambda self, batch, size: steps.append((len(batch.ids), size)) or fill(self, batch, size),
    )
    assert_gives_the_reference_tokens(engine, checkpoint())
    assert (3, 4) in steps, "three decodes should have been padded to a graph of four"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"enforce_eager": True}),
        ("mistral", {"num_kv_blocks": 2, "speculative": "ngram"}),
        ("qwen3", {"deterministic": True, "enforce_eager": True}),
        ("qwen2", {"cpu_offload_gb": 3e-5}),
        ("gemma2", {"enforce_eager": True}),
        ("gemma4_text", {}),
        ("olmo2", {"enforce_eager": True}),
    ],
)
def test_other_families_and_settings_give_the_reference_tokens(start, checkpoint, family, settings):
    engine = start(family, checks=(), **settings)
    assert engine.info.fallbacks == []
    assert_gives_the_reference_tokens(engine, checkpoint(family), PROMPTS[:2])


def test_int8_weights_and_an_fp8_cache_stay_near_the_reference(start, checkpoint):
    engine = start(
        checks=["matmul", "rope"], quantization="int8", kv_cache_dtype="fp8", max_num_batched_tokens=4
    )
    assert engine.info.fallbacks == []
    assert_gives_the_reference_tokens(engine, checkpoint(), PROMPTS[2:], near_tie=0.3)


def test_deterministic_logprobs_are_the_same_alone_and_in_a_batch(start):
    engine = start(checks=(), deterministic=True, max_num_batched_tokens=4)
    params = SamplingParams(max_tokens=2, seed=1, top_p=0.9, logprobs=1, ignore_eos=True)
    (alone,) = generate(engine, [PROMPTS[2]], params)
    _, chunked_in_a_batch = generate(engine, [[5, 6], PROMPTS[2]], params)
    assert [delta.logprobs for delta in alone] == [delta.logprobs for delta in chunked_in_a_batch]


def test_only_as_much_is_offloaded_as_was_asked(gpu):
    fast = kernels.GpuKernels(gpu, torch.float16, None, "int4", offload_bytes=1000)
    weight, x = torch.randn(32, 64).half(), Samples(gpu.device, torch.float16).normal(2, 64)
    away, here = fast.pack_linear(weight), fast.pack_linear(weight)
    assert isinstance(away, kernels.Offloaded)
    assert not isinstance(here, kernels.Offloaded)
    assert away.weight.codes.device.type == "cpu"
    assert torch.equal(fast.linear(x, away), fast.linear(x, here))


def test_prompt_logprobs_keep_within_the_rows_that_were_profiled(start, checkpoint, monkeypatch):
    monkeypatch.setattr("upwell_engine.runtime.devices.LOGIT_ROWS", 4)
    rows, sample = [], kernels.GpuKernels.sample
    monkeypatch.setattr(
        kernels.GpuKernels,
        "sample",
        lambda self, logits, draws: rows.append(len(logits)) or sample(self, logits, draws),
    )
    engine, prompt = start(checks=(), enforce_eager=True), PROMPTS[0][:10]
    (deltas,) = generate(engine, [prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert rows[0] == max(rows) == 4
    expected = reference_logprobs(checkpoint(), prompt)[range(9), prompt[1:]].tolist()
    assert [each[0].logprob for each in deltas[0].prompt_logprobs[1:]] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("tokens", "sequences", "rows"), [(256, 64, 256), (8192, 64, 512), (8192, 900, 900)])
def test_a_step_has_as_few_rows_of_logits_on_a_cpu_as_on_a_gpu(gpu, tokens, sequences, rows):
    settings = EngineSettings(max_num_batched_tokens=tokens, max_num_seqs=sequences)
    assert place_on_cpu(settings, "float16", ALONE).max_logit_rows == rows
    assert place_on_gpu(settings, "float16", ALONE, gpu, []).max_logit_rows == rows


def test_padding_leaves_nothing_of_the_step_before(gpu):
    samples, static = Samples(gpu.device, torch.float16), graphs.StaticBatch(8, 3, gpu.device)
    static.fill(samples.batch([(40, 41)] * 8), 8)
    batch = samples.batch([(0, 2), (7, 8)])
    static.fill(batch, 4)
    padded = static.view(4)
    assert padded.query_offsets.tolist() == [0, 2, 3, 4, 4]
    assert padded.context_lengths.tolist() == [2, 8, 0, 0]
    assert padded.slots.tolist() == [*batch.slots.tolist(), -1]
    assert padded.positions.tolist() == [0, 1, 7, 0]
    assert padded.logit_rows.tolist() == [1, 2, 0, 0]


def test_padding_touches_no_state_and_no_windowed_page(gpu):
    samples, static = Samples(gpu.device, torch.float16), graphs.StaticBatch(4, 3, gpu.device, True, True)
    for spans, reads, writes in ([(0, 1)] * 4, [1] * 4, [2] * 4), ([(0, 2), (7, 8)], [-1, 5], [-1, 4, 5]):
        batch = samples.batch(spans)
        windows = {"window_slots": batch.slots + 160, "window_table": batch.page_table + 10}
        states = {"state_reads": samples.integers(reads), "state_writes": samples.integers(writes)}
        static.fill(replace(batch, **windows, **states), 4)
    padded = static.view(4)
    assert (padded.state_reads.tolist(), padded.state_writes.tolist()) == ([-1, 5, -1, -1], [-1, 4, 5, -1])
    assert padded.for_window(8).slots.tolist() == [*windows["window_slots"].tolist(), -1]
    assert torch.equal(padded.for_window(8).page_table[:2, :1], windows["window_table"])


def test_every_decode_batch_has_a_graph_near_its_size():
    sizes = graphs.padded_sizes(BatchLimits(8192, 256, 1))
    assert (sizes[0], sizes[-1]) == (1, 512)
    assert all(0 < b - a <= 32 for a, b in itertools.pairwise(sizes))
    assert graphs.padded_sizes(BatchLimits(12, 3, 1)) == [1, 2, 4, 8, 12]


def cannot_compile(*arguments):
    raise RuntimeError("ptxas said no")


@pytest.mark.parametrize(
    ("target", "name", "fault", "fallbacks", "reason"),
    [
        (
            rowwise,
            "activate",
            lambda x, *_: x[:, : x.shape[1] // 2],
            ["activation"],
            "away from the reference",
        ),
        (attention, "attend", cannot_compile, ["attention", "cuda_graphs"], "ptxas said no"),
        (graphs.StaticBatch, "fill", lambda *_: None, ["cuda_graphs"], "a replay's logits"),
    ],
)
def test_a_broken_part_stops_the_start_or_if_allowed_falls_back_alone(
    start, checkpoint, monkeypatch, target, name, fault, fallbacks, reason
):
    monkeypatch.setattr(target, name, fault)
    settings = {"checks": [part for part in fallbacks if part != "cuda_graphs"], "max_num_batched_tokens": 4}
    with pytest.raises(LoadError, match=f"{fallbacks[0]} failed .*{reason}.*--allow-kernel-fallback"):
        start(**settings)
    engine = start(allow_kernel_fallback=True, **settings)
    assert engine.info.fallbacks == fallbacks
    assert fallbacks[0] in engine.info.warnings[0]
    assert reason in engine.info.warnings[0]
    assert_gives_the_reference_tokens(engine, checkpoint(), PROMPTS[2:])


def test_fast_attention_takes_the_query_of_a_rope_that_fell_back(start, checkpoint, monkeypatch):
    """GPT-2 turns nothing, so the reference's query is a view of Q, K and V."""
    monkeypatch.setattr(rowwise, "rope_and_store", cannot_compile)
    engine = start("gpt2", checks=["rope"], allow_kernel_fallback=True, max_num_batched_tokens=4)
    assert engine.info.fallbacks == ["rope", "cuda_graphs"]
    assert_gives_the_reference_tokens(engine, checkpoint("gpt2"), PROMPTS[2:])


@pytest.mark.parametrize("allowed", [False, True])
def test_a_rank_whose_capture_fails_ends_the_load_and_casts_no_vote(gpu, allowed):
    """The others are inside the model's collectives, so they would never vote."""
    votes = []
    fast = kernels.GpuKernels(gpu, torch.float16, fallbacks=self_check.Fallbacks(votes.append, allowed, 2))
    with pytest.raises(LoadError, match=r"cuda_graphs failed.*ptxas said no.*--enforce-eager"):
        fast.accelerate(cannot_compile, BatchLimits(1, 1, 1))
    assert votes == []


def with_memory(monkeypatch, gpu, free_at_first, free_after_profiling, total, others_took=0):
    readings = iter([(free_at_first * MIB, total * MIB), (free_after_profiling * MIB, total * MIB)])
    ours = iter([7 * MIB, (7 + free_at_first - free_after_profiling - others_took) * MIB])
    monkeypatch.setattr(type(gpu), "memory", lambda self: next(readings))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: next(ours))


@pytest.mark.parametrize(("others_took", "pool"), [(0, 400), (240, 400), (-100, 400), (500, 144)])
def test_others_shrink_the_pool_only_by_taking_what_it_needs(gpu, monkeypatch, others_took, pool):
    """We may use 500 MiB and have used 100. 256 of what is free are never spent."""
    with_memory(monkeypatch, gpu, 1000, 900 - others_took, 2000, others_took)
    budget = MemoryBudget(gpu, EngineSettings(gpu_memory_utilization=0.25), [(MIB, 0)])
    assert budget.pool_bytes(1, MIB) // MIB == pool


def test_the_pool_takes_what_profiling_leaves_and_shares_it_with_a_draft(start, checkpoint, gpu, monkeypatch):
    page_bytes = 2 * 2 * 16 * 32 * 2  # Layers, K and V, tokens, the head's size, float16.
    settings = {
        "checks": (),
        "max_num_seqs": 4096,
        "max_num_batched_tokens": 2,
        "gpu_memory_utilization": 0.5,
    }
    # Of 1000 MiB we may use 500, whatever another process holds, and have used 497.
    with_memory(monkeypatch, gpu, 900, 403, 1000)
    assert start(**settings).stats().kv_blocks_total == 3 * MIB // page_bytes
    with_memory(monkeypatch, gpu, 900, 403, 1000)
    engine = start(speculative=checkpoint("mistral"), **settings | {"max_num_batched_tokens": 4})
    assert engine.stats().kv_blocks_total == 3 * MIB // (2 * page_bytes)
    assert_gives_the_reference_tokens(engine, checkpoint(), PROMPTS[2:])


@pytest.mark.parametrize(
    ("free_after_profiling", "settings", "words"),
    [
        (0, {"gpu_memory_utilization": 1e-4}, "weights take 0.18 MiB, before any room.*only 0.10 MiB"),
        (100, {}, "the largest step and the graphs 0.88 GiB, and 2 KV pages"),
        (101, {"num_kv_blocks": 1000}, "1000 KV pages 3.91 MiB"),
    ],
)
def test_a_model_that_cannot_fit_is_refused(start, gpu, monkeypatch, free_after_profiling, settings, words):
    with_memory(monkeypatch, gpu, 1000, free_after_profiling, 1000)
    with pytest.raises(LoadError, match=f"{words}.*--quantization.*--cpu-offload-gb"):
        start(checks=(), max_num_batched_tokens=1, enforce_eager=True, **settings)


def test_a_t4_runs_in_float16(start, gpu, monkeypatch):
    gpu.capability = 75
    monkeypatch.setattr("upwell_engine.kernels.gpu.hardware.open_gpu", lambda index: gpu)
    assert (
        start(checks=(), dtype="auto", max_num_batched_tokens=2, enforce_eager=True).info.dtype == "float16"
    )
    with pytest.raises(InvalidArgument, match="must be auto or float16, not bfloat16"):
        start(dtype="bfloat16")


def test_a_step_is_queued_before_the_last_is_read_and_reads_no_tensor_itself(start, monkeypatch):
    engine, events = start(checks=(), max_num_batched_tokens=2), []

    def watch(owner, name, mode):
        original = getattr(owner, name)

        def watched(*arguments):
            events.append(name)
            with mode():
                return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(Runner, "forward", Capturable)
    watch(Runner, "sample", Capturable)
    watch(SampledTokens, "wait", nullcontext)
    params = SamplingParams(
        max_tokens=3,
        min_tokens=3,
        top_k=9,
        logit_bias={5: 1},
        logprobs=2,
        repetition_penalty=2,
        bad_words="ab",
    )
    generate(engine, [[40]], params)
    assert events == ["forward", "sample", *["forward", "wait", "sample"] * 2, "wait"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no bfloat16 and no streams")
def test_on_a_real_gpu_a_launch_never_waits(start, checkpoint):
    engine = start(dtype="auto")
    assert engine.info.fallbacks == []
    torch.cuda.set_sync_debug_mode("error")
    try:
        generate(
            engine,
            params=SamplingParams(max_tokens=4, top_k=9, top_p=0.9, logprobs=2, n=2, repetition_penalty=2),
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_gives_the_reference_tokens(engine, checkpoint(), near_tie=0.2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_real_gpus_give_the_reference_tokens(start, checkpoint):
    engine = start(tensor_parallel_size=2)
    try:
        assert engine.info.fallbacks == []
        assert_gives_the_reference_tokens(engine, checkpoint())
    finally:
        engine.close()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"device": "gpu"}, "device must be auto, cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "needs cuda:99, but PyTorch sees"),
        ({"tensor_parallel_size": 64}, "needs cuda:63"),
        ({"dtype": "float32"}, "dtype on this GPU must be"),
        ({"kv_cache_dtype": "float32"}, "kv_cache_dtype on a GPU must be"),
        ({"device": "cpu", "kv_cache_dtype": "fp8"}, "kv_cache_dtype fp8 needs a GPU"),
        ({"device": "cpu", "quantization": "fp8"}, "quantization fp8 needs a GPU"),
        ({"device": "cpu", "cpu_offload_gb": 1}, "cpu_offload_gb needs a GPU"),
        ({"device": "cpu", "gpu_memory_utilization": 0.5}, "gpu_memory_utilization needs a GPU"),
    ],
    ids=str,
)
def test_settings_that_the_device_cannot_honour_are_refused_by_name(start, settings, words):
    with pytest.raises((InvalidArgument, LoadError), match=words):
        start(**settings)
