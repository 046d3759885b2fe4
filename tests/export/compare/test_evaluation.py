import gc
import math
import random
import shutil
import weakref
from collections import namedtuple

import pytest
import tokenizers
import torch
import torch.nn.functional as F

from tests.support.checkpoints import byte_tokenizer, load_reference, write_tiny_checkpoint
from upwell_engine import LLM, SamplingParams
from upwell_engine.models.decoder import Decoder
from upwell_engine.settings import EngineSettings
from upwell_engine.text.tokenizer import Tokenizer
from upwell_export.compression import evaluation
from upwell_export.compression.account import account
from upwell_export.compression.chunks import read_chunks
from upwell_export.compression.evaluation import evaluate, evaluation_text
from upwell_export.errors import ExportError


def exact(model, **settings):
    return EngineSettings(model=model, kv_cache_dtype="float32", **settings)


def random_chunks(count, length):
    generator = random.Random(0)
    return [[generator.randrange(3, 259) for _ in range(length)] for _ in range(count)]


@pytest.mark.parametrize("length", [3, 41, 700])
def test_every_figure_matches_transformers(tiny_llama, tmp_path, monkeypatch, length):
    monkeypatch.setattr(evaluation, "LOGITS_AT_ONCE", 259 * 7)
    student = write_tiny_checkpoint(tmp_path, "gpt2", seed=1)
    chunks = random_chunks(2, length)
    ids = torch.tensor(chunks)
    with torch.no_grad():
        p, q = (
            load_reference(m)[0](ids).logits[:, length // 2 : -1].flatten(0, 1) for m in (tiny_llama, student)
        )
    targets = ids[:, length // 2 + 1 :].flatten()

    first, second, again = evaluate([exact(tiny_llama), exact(student), exact(tiny_llama)], chunks)

    assert first.perplexity == pytest.approx(F.cross_entropy(p, targets).exp().item(), rel=1e-3)
    assert second.perplexity == pytest.approx(F.cross_entropy(q, targets).exp().item(), rel=1e-3)
    kl = (p.softmax(1) * (p.log_softmax(1) - q.log_softmax(1))).sum(1).mean()
    assert second.divergence.kl == pytest.approx(kl.item(), rel=1e-3)
    assert second.divergence.top1 == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert second.divergence.logit_mse == pytest.approx(F.mse_loss(q, p).item(), rel=1e-3)
    assert second.divergence.logit_cosine == pytest.approx(F.cosine_similarity(p, q).mean().item(), abs=1e-4)
    assert (again.perplexity, again.divergence.kl, again.divergence.top1) == (first.perplexity, 0, 1)


def test_perplexity_is_that_of_the_served_logprobs(tiny_llama):
    chunks = random_chunks(2, 64)
    results = LLM(tiny_llama, quantization="int4").generate(
        chunks, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False
    )
    served = [scores[0].logprob for result in results for scores in result.prompt_logprobs[33:]]
    (quality,) = evaluate([EngineSettings(model=tiny_llama, quantization="int4")], chunks)
    assert quality.perplexity == pytest.approx(math.exp(-sum(served) / len(served)), rel=1e-5)


def test_each_model_is_freed_before_the_next_loads(tiny_llama, monkeypatch, request):
    alive, counts, load = weakref.WeakSet(), [], Decoder.load

    def counted(model, loader):
        alive.add(model)
        counts.append(len(alive))
        load(model, loader)

    monkeypatch.setattr(Decoder, "load", counted)
    gc.disable()
    request.addfinalizer(gc.enable)
    evaluate([exact(tiny_llama)] * 3, random_chunks(1, 16))
    assert counts == [1, 1, 1]


def test_other_vocabularies_are_not_comparable(tiny_llama, tmp_path):
    padded = write_tiny_checkpoint(tmp_path / "padded", vocab_size=320)
    respelled = shutil.copytree(tiny_llama, tmp_path / "respelled")
    file = respelled / "tokenizer.json"
    file.write_text(
        file.read_text().replace('"a":', '"swap":').replace('"b":', '"a":').replace('"swap":', '"b":')
    )

    _, wider, other = evaluate(
        [exact(tiny_llama), exact(padded), exact(str(respelled))], random_chunks(1, 16)
    )

    assert wider.perplexity > 1 and wider.divergence is None and "320 logits" in wider.not_comparable
    assert (other.perplexity, other.divergence) == (None, None) and "vocabulary" in other.not_comparable


def test_a_full_disk_is_refused_before_scoring(tiny_llama, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: namedtuple("Usage", "free")(1000))
    with pytest.raises(ExportError, match="TMPDIR"):
        evaluate([exact(tiny_llama)] * 2, random_chunks(1, 16))


def test_chunks_fit_the_shortest_context(tiny_llama, tmp_path):
    short = write_tiny_checkpoint(tmp_path, max_position_embeddings=48)
    chunks = evaluation_text([exact(tiny_llama), exact(short)], None, 3, 512)
    assert [len(chunk) for chunk in chunks] == [48] * 3 and chunks[0] != chunks[1]


@pytest.mark.parametrize("bos", [False, True])
def test_a_file_is_cut_as_llama_cpp_cuts_it(tmp_path, bos):
    backend = byte_tokenizer().backend_tokenizer
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|start|> $A", special_tokens=[("<|start|>", 1)]
        )
    tokenizer, file = Tokenizer(backend), tmp_path / "text"
    file.write_text("\ufeffabc<|end|>defg")
    chunks = read_chunks(file, tokenizer, 9, 4)
    expected = ["<|start|>abc", "<|start|>|en", "<|start|>|>d"] if bos else ["abc<", "|end", "|>de"]
    assert [tokenizer.decode(chunk, skip_special_tokens=False) for chunk in chunks] == expected


def test_only_the_start_of_a_long_file_is_read(tmp_path):
    file = tmp_path / "text"
    file.write_bytes(b"words " * 100_000 + b"\xff")
    assert len(read_chunks(file, Tokenizer(byte_tokenizer().backend_tokenizer), 2, 8)) == 2


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "cannot read"), (b"", "has 0 tokens"), (b"\xff" * 99, "not UTF-8"), (b"a\0" * 99, "not UTF-8")],
)
def test_bad_text_is_refused(tmp_path, content, complaint):
    file = tmp_path / "text"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(ExportError, match=complaint):
        read_chunks(file, Tokenizer(byte_tokenizer().backend_tokenizer), 2, 8)


def test_a_jsonl_file_is_scored_on_its_texts(tmp_path):
    file, tokenizer = tmp_path / "texts.jsonl", Tokenizer(byte_tokenizer().backend_tokenizer)
    file.write_text('{"id": 1, "text": "pear"}\n{"text": "plum"}\n')
    assert read_chunks(file, tokenizer, 1, 10) == [tokenizer.encode("pear\n\nplum")]
    file.write_text('{"prompt": "pear"}')
    with pytest.raises(ExportError, match='line 1 is not an object with a string "text"'):
        read_chunks(file, tokenizer, 1, 10)


def test_the_account_gives_size_and_quality(tiny_llama, tmp_path):
    lines = account(tiny_llama, write_tiny_checkpoint(tmp_path, dtype=torch.bfloat16)).splitlines()
    assert "1,016 tokens of upwell:manual-1" in lines[0]
    assert lines[1].split()[0] == "size" and "(-49." in lines[1]
    assert 0 < float(lines[3].split()[2]) < 0.01
    assert 90 < float(lines[4].split()[2].rstrip("%")) <= 100


def test_the_account_of_a_student_shows_it_before_and_after(tiny_llama, tmp_path):
    untrained, text = write_tiny_checkpoint(tmp_path, seed=1), tmp_path / "text"
    text.write_text("some words " * 30)
    rows = account(tiny_llama, tiny_llama, text, before=untrained).splitlines()
    teacher, before, after = map(float, rows[3].split()[1:6:2])
    assert teacher == after != before
    assert rows[4].endswith("-> 0.0000 nats a token") and rows[5].endswith("-> 100.0%")
