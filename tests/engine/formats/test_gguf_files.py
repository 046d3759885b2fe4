"""llama.cpp's file, written again by the `gguf` library with one thing changed."""

import random

import gguf
import numpy as np
import pytest
import torch

from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.foreign import FIXTURES, error_against_maker
from upwell_engine import LLM
from upwell_engine.chat.template import ChatTokenizer
from upwell_engine.checkpoints.gguf.header import Header
from upwell_engine.checkpoints.gguf.vocabulary import end_tokens, read_tokenizer
from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import LoadError

NAME = "llama-quantize"
ORIGINAL = FIXTURES / NAME / "model.gguf"
Type = gguf.GGMLQuantizationType


@pytest.fixture(scope="module")
def original():
    return gguf.GGUFReader(ORIGINAL)


@pytest.fixture
def rewrite(original, tmp_path):
    def write(keys=(), tensors=(), **options):
        """None removes a key or a tensor. A tensor is its array and its type."""
        stored = {key: field.contents() for key, field in original.fields.items() if "GGUF." not in key}
        stored |= dict(keys)
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", stored.pop("general.architecture"), **options)
        for key, value in stored.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        arrays = {each.name: (each.data, each.tensor_type) for each in original.tensors} | dict(tensors)
        for name, tensor in arrays.items():
            if tensor:
                writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return min(tmp_path.glob("*.gguf"))

    return write


@pytest.mark.parametrize(
    ("kind", "dtype", "limit"),
    [("F32", "float32", 2e-3), ("F16", "float16", 5e-3), ("BF16", "bfloat16", 0.04)],
)
def test_float_types(original, rewrite, kind, dtype, limit):
    matrices = {
        each.name: gguf.dequantize(each.data, each.tensor_type)
        for each in original.tensors
        if len(each.shape) == 2
    }
    path = rewrite(
        tensors={name: (gguf.quantize(each, Type[kind]), Type[kind]) for name, each in matrices.items()}
    )
    source = Source.open(str(path))
    assert (source.stored_dtype, source.checkpoint.quantization) == (dtype, None)
    assert error_against_maker(NAME, path, device="cpu", kv_cache_dtype="float32") < limit


def test_a_model_in_several_files(rewrite, tmp_path):
    first = rewrite(split_max_tensors=4)
    assert error_against_maker(NAME, first, device="cpu") < 0.04
    second = tmp_path / "model-00002-of-00003.gguf"
    assert (
        Source.open(str(second)).checkpoint.fingerprint() == Source.open(str(first)).checkpoint.fingerprint()
    )
    with pytest.raises(LoadError, match="one of 3 parts"):
        LLM(second.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(LoadError, match=second.name):
        LLM(first)


@pytest.mark.parametrize(
    ("keys", "tensors", "named"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture mamba"),
        ({"general.type": "adapter"}, {}, "general.type is adapter"),
        ({"llama.expert_count": 8}, {}, "has experts, but lacks the tensor blk.0.ffn_down_exps"),
        ({"llama.attention.scale": 0.5}, {}, "llama.attention.scale to 0.5"),
        ({"llama.attention.head_count_kv": [1.5]}, {}, r"head_count_kv to \[1.5\]"),
        ({"prism.hadamard.version": 1}, {}, "rotated weights"),
        ({"llama.rope.dimension_count": 32}, {}, "rope.dimension_count to 32"),
        ({"llama.rope.scaling.type": "longrope", "llama.rope.scaling.factor": 2.0}, {}, "longrope"),
        ({"llama.rope.scaling.factor": -2.0}, {}, "rope.scaling.factor to -2.0"),
        ({"llama.rope.freq_base": 0.0}, {}, "rope.freq_base to 0.0"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, {}, "rms_epsilon to nan"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.block_count": "one"}, {}, "llama.block_count .* must be of type int"),
        ({"llama.block_count": 2}, {}, "lacks the tensor blk.1"),
        ({"llama.attention.head_count": 0}, {}, "head_count to 0"),
        ({"llama.feed_forward_length": 512}, {}, r"ffn_gate.weight is Q3_K \[256, 256\]"),
        ({"tokenizer.ggml.pre": "command-r"}, {}, "tokenizer.ggml.pre to command-r"),
        ({"tokenizer.ggml.pre": None}, {}, "tokenizer.ggml.pre to nothing"),
        ({"tokenizer.ggml.model": "bert"}, {}, "kind bert"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "cannot load the tokenizer"),
        (
            {},
            {"blk.0.ffn_up.weight": (np.zeros((256, 66), np.uint8), Type.IQ2_XXS)},
            "ffn_up.weight .* IQ2_XXS",
        ),
        ({}, {"blk.0.ffn_up.weight": None}, "lacks the tensor blk.0.ffn_up.weight"),
        ({}, {"blk.0.extra.weight": (np.zeros(4, np.float32), Type.F32)}, "cannot use: blk.0.extra.weight"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(rewrite, keys, tensors, named):
    with pytest.raises(LoadError, match=named):
        LLM(rewrite(keys, tensors))


def test_a_file_cut_anywhere_is_named(original, tmp_path):
    content, path = ORIGINAL.read_bytes(), tmp_path / "cut.gguf"
    for length in [*range(4, int(original.data_offset), 97), len(content) // 2, len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(LoadError, match=r"cut\.gguf is cut short"):
            Source.open(str(path))


def test_a_damaged_header_loads_or_is_refused(original, tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "damaged.gguf", 0
    for _ in range(150):
        content = bytearray(ORIGINAL.read_bytes())
        # The sizes come first, and the list of tensors last.
        content[rng.randrange(-900, 900) % int(original.data_offset)] = rng.choice([0, 1, 9, 64, 255])
        path.write_bytes(content)
        try:
            Source.open(str(path))
        except LoadError:
            refused += 1
    assert refused > 30


def test_what_is_not_a_gguf_file_of_ours_is_named(tmp_path):
    path, content = tmp_path / "model.gguf", ORIGINAL.read_bytes()
    with pytest.raises(LoadError, match="there is no file"):
        LLM(path)
    starts = {b"": "not a GGUF file", b"GGUF\1\0\0\0": "version 1", b"GGUF\0\0\0\3": "big-endian"}
    for start, named in starts.items():
        path.write_bytes(start + content[8:])
        with pytest.raises(LoadError, match=named):
            LLM(path)
    with pytest.raises(LoadError, match=r"folder of GGUF files.*model\.gguf"):
        LLM(tmp_path)


def test_rope_divisors_are_applied(rewrite):
    divisors = np.linspace(1, 8, 32, dtype=np.float32)
    plain, scaled = (
        Source.open(str(path)).model
        for path in (ORIGINAL, rewrite(tensors={"rope_freqs.weight": (divisors, Type.F32)}))
    )
    assert torch.equal(scaled.ropes[0].frequencies, plain.ropes[0].frequencies / torch.from_numpy(divisors))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_files_sampling_defaults_apply(rewrite):
    keys = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1}
    llm = LLM(rewrite({f"general.sampling.{key}": value for key, value in keys.items()}))
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}
    assert llm._engine.info.sampling_defaults == expected


def test_layers_that_only_draft_tokens_are_passed_over(rewrite):
    drafting = {"blk.1.nextn.enorm.weight": (np.ones(256, np.float32), Type.F32)}
    path = rewrite({"llama.block_count": 2, "llama.nextn_predict_layers": 1}, drafting)
    assert error_against_maker(NAME, path, device="cpu") < 0.04


def test_the_file_has_its_own_tokenizer_and_template():
    source = Source.open(str(ORIGINAL))
    tokenizer, message = source.tokenizer, {"role": "user", "content": "é<|end|>"}
    assert (tokenizer.encode("ab<|end|>"), source.model.eos_token_ids) == ([259, 2], {2})
    assert tokenizer.chat_template == CHAT_TEMPLATE
    prompt = tokenizer.encode_chat([message])
    assert (tokenizer.decode(prompt), prompt.count(2)) == ("user\né<|end|>\nassistant\n", 1)


def described(tokens, types, **keys):
    keys |= {"tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Header(ORIGINAL, metadata | {"general.architecture": "llama"}, {})


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", ["HeLLo", "'", "S", "Ġ1234", ".", "Ċ"]),
        ("smollm", ["HeLLo", "'", "S", "Ġ", "1", "2", "3", "4", ".", "Ċ"]),
        ("llama-bpe", ["HeLLo", "'S", "Ġ", "123", "4", ".Ċ"]),
        ("qwen2", ["HeLLo", "'S", "Ġ", "1", "2", "3", "4", ".Ċ"]),
        ("qwen35", ["HeLLo", "'S", "Ġ", "1", "2", "3", "4", ".Ċ"]),
        ("gpt-4o", ["He", "LLo'S", "Ġ", "123", "4", ".Ċ"]),
        ("tekken", ["He", "LLo", "'S", "Ġ", "1", "2", "3", "4", ".Ċ"]),
    ],
)
def test_text_is_split_as_the_file_says(pre, pieces):
    header = described(["a", "<s>", "</s>", "<|eot_id|>"], [1, 3, 3, 3], model="gpt2", pre=pre, merges=[])
    backend = read_tokenizer(header).backend_tokenizer
    assert [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str("HeLLo'S 1234.\n")] == pieces
    assert backend.encode("a").ids == ([1, 0] if pre in ("llama-bpe", "tekken") else [0])
    assert end_tokens(header) == {2, 3}


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes():
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    scores = [0.0] * 9 + [-3.0, -1.0, -2.0]
    header = described(tokens, [2, 3, 3, 6, 6] + [1] * 7, model="llama", scores=scores)
    backend = read_tokenizer(header).backend_tokenizer
    encoded = backend.encode("abc é")
    assert encoded.tokens == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert backend.decode(encoded.ids) == "abc é"


@pytest.mark.parametrize(
    ("others", "ends"),
    [
        ({"<|end|>": 3, "<|user|>": 3}, ["<|end|>"]),
        ({"<end_of_turn>": 4, "</s>": 4}, ["<end_of_turn>"]),
        ({"<turn|>": 3, "<|tool_response>": 4, "</s>": 1}, ["<turn|>", "<|tool_response>"]),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, ["<|return|>", "<|call|>"]),
    ],
)
def test_a_turn_ends_at_the_marks_that_llama_cpp_knows(others, ends):
    tokens = ["a", "<s>", "<stop>", *others]
    header = described(tokens, [1, 3, 3, *others.values()])
    assert [tokens[index] for index in sorted(end_tokens(header))] == ["<stop>", *ends]


def test_gemma4_joins_by_its_merges_and_keeps_its_marks_special():
    tokens = ["<unk>", "<bos>", "<eos>", "<|channel>", "▁", "\n", "a", "\n\n", "▁a", "▁▁"]
    merges = ["\n \n", "▁ a", "▁ ▁"]
    header = described(tokens, [2, 3, 3, 4] + [1] * 6, model="gemma4", merges=merges)
    tokenizer = ChatTokenizer(ORIGINAL, None, read_tokenizer(header))
    assert tokenizer.encode("a\n\n  a") == [1, 6, 7, 4, 8]
    assert tokenizer.decode([8, 3, 6]) == " aa"


@pytest.mark.parametrize(("name", "spaces"), [("Phi-3.5-mini", 0), ("Other", 2)])
@pytest.mark.parametrize("start", ["", "<s>", "{{ bos_token }}"])
def test_a_chat_has_one_bos_and_phi3s_marks_swallow_whitespace(name, spaces, start):
    header = described(["<unk>", "<s>", "</s>", "<|user|>", "▁", "a"], [2, 3, 3, 3, 1, 1], model="llama")
    template = start + "<|user|>  {{ messages[0].content }}"
    header.metadata.update({"general.name": name, "tokenizer.chat_template": template})
    tokenizer = ChatTokenizer(ORIGINAL, None, read_tokenizer(header))
    assert tokenizer.encode_chat([{"role": "user", "content": "a"}]) == [1, 3, 4, *[4] * spaces, 5]
