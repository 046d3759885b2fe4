"""An adapter's files as trainers write them: each is applied, or refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.test_download import NAME, contents, hub  # noqa: F401
from tests.engine.test_families import SCORED, assert_logprobs_match
from tests.support.adapters import peft_model, write_adapter
from tests.support.checkpoints import byte_tokenizer, write_tiny_checkpoint
from tests.support.foreign import copy_fixture
from upwell_engine import LLM
from upwell_engine.checkpoints.adapter_files import fetch_adapter, fetch_model
from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.loading import load_engine
from upwell_engine.settings import EngineSettings

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return load_engine(EngineSettings(model=tiny_llama, device="cpu", max_lora_rank=8))


@pytest.fixture(scope="module")
def original(tiny_llama, tmp_path_factory):
    return write_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def copy(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


def rewrite(folder, change):
    save_file(
        change({key: each.clone() for key, each in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS
    )


def reconfigure(folder, encoding="utf-8", **changes):
    config = json.loads((folder / CONFIG).read_text()) | changes
    (folder / CONFIG).write_text(json.dumps(config), encoding=encoding)


def assert_refused(engine, folder, cause):
    with pytest.raises(LoadError, match=f"cannot load the adapter refused: .*{cause}"):
        engine.load_adapter("refused", str(folder))
    assert "refused" not in engine.info.adapters


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.model.model.", "base_model.model."),
        ("base_model.model.model.", "module._orig_mod.base_model.model.language_model.model."),
        (".self_attn", "._checkpoint_wrapped_module.self_attn"),
        (".weight", ".default.weight"),
    ],
)
def test_keys_with_another_prefix_give_the_same_weights(engine, original, copy, old, new):
    rewrite(copy, lambda tensors: {key.replace(old, new): each for key, each in tensors.items()})
    assert engine.load_adapter("copy", str(copy)) == engine.load_adapter("original", original)


def test_so_do_a_pickle_a_config_from_windows_and_the_path_of_a_file(engine, original, copy):
    torch.save(load_file(copy / WEIGHTS), copy / "adapter_model.bin")
    (copy / WEIGHTS).unlink()
    reconfigure(copy, "utf-16", an_option_of_a_later_peft=16)
    assert engine.load_adapter("copy", copy / "adapter_model.bin") == engine.load_adapter(
        "original", original
    )


def test_the_digest_covers_the_scale(engine, original, copy):
    reconfigure(copy, lora_alpha=7)
    assert engine.load_adapter("copy", str(copy)) != engine.load_adapter("original", original)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora to True .DoRA"),
        ({"modules_to_save": ["lm_head"]}, "its own base_model.model.lm_head.weight"),
        ({"modules_to_save": ["norm"]}, "its own .*norm.weight"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embed_tokens.lora_embedding_A"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"rank_pattern": {"up_proj": 9}}, "up_proj has rank 9, and max_lora_rank is 8"),
    ],
)
def test_what_peft_can_do_and_we_cannot_is_refused(engine, tiny_llama, tmp_path, options, cause):
    assert_refused(engine, write_adapter(tiny_llama, tmp_path, **options), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "such as experts"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        ({"r": 8}, "has rank 4, but its config says 8"),
        ({"lora_alpha": None}, "lora_alpha must be a number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern has a key that is no regular expression"),
    ],
)
def test_a_config_that_we_would_not_follow_is_refused(engine, copy, changes, cause):
    reconfigure(copy, **changes)
    assert_refused(engine, copy, cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: {}, "no LoRA weights"),
        (
            lambda tensors: {k: v for k, v in tensors.items() if k != f"{QUERY}.lora_B.weight"},
            "lacks .*lora_B",
        ),
        (lambda tensors: tensors | {f"{QUERY}.lora_A.weight": torch.full((4, 64), torch.nan)}, "finite"),
        (lambda tensors: tensors | {f"{QUERY}.lora_A.weight": torch.ones(4, 65)}, "for another base"),
        (lambda tensors: tensors | {f"{QUERY}.lora_A.other.weight": torch.ones(4, 64)}, "several adapters"),
        (lambda tensors: tensors | {f"{QUERY}.base_layer.bias": torch.ones(64)}, "its own .*bias"),
        (lambda tensors: {k.replace("layers.1", "layers.2"): v for k, v in tensors.items()}, "layers.2"),
        (
            lambda tensors: {k.replace("model.layers", "model.visual.layers"): v for k, v in tensors.items()},
            "visual",
        ),
        (lambda tensors: tensors | {"base_model.model.lm_head.weight": torch.ones(300, 64)}, "lm_head"),
    ],
)
def test_weights_that_we_would_not_apply_are_refused(engine, copy, change, cause):
    rewrite(copy, change)
    assert_refused(engine, copy, cause)


def test_added_tokens_are_refused_but_for_padding(engine, copy):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(copy)
    engine.load_adapter("padded", str(copy))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(copy)
    assert_refused(engine, copy, "adds tokens that the base lacks, such as '<tool>'")


def test_missing_and_damaged_files(engine, copy, tiny_llama):
    assert_refused(engine, copy / "absent", "there is no folder")
    assert_refused(engine, copy.parent, f"has no {CONFIG}.*copy is one")
    assert_refused(engine, tiny_llama, "not the folder of a PEFT adapter")
    (copy / "tokenizer.json").write_text("{")
    assert_refused(engine, copy, "tokenizer.json must be valid JSON")
    (copy / WEIGHTS).write_bytes((copy / WEIGHTS).read_bytes()[:-9])
    assert_refused(engine, copy, "cut short or damaged")
    (copy / WEIGHTS).unlink()
    assert_refused(engine, copy, f"has no {WEIGHTS}")
    (copy / CONFIG).write_text("{")
    assert_refused(engine, copy, "must be valid JSON")


def test_an_adapter_given_as_the_model_brings_its_base_and_its_template(tiny_llama, original, copy, engine):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0]['content'] }}!"
    tokenizer.save_pretrained(copy)
    llm = LLM(copy, device="cpu", kv_cache_dtype="float32")
    (result,) = llm.generate([[5, 6, 7]], SCORED, use_tqdm=False)
    assert_logprobs_match(peft_model(tiny_llama, original), [5, 6, 7], result)
    assert llm._engine.tokenizer.chat_template == tokenizer.chat_template
    info = load_engine(EngineSettings(model=original, device="cpu")).info
    assert (info.model, info.adapters) == (original, {})
    assert info.revision != engine.info.revision
    with pytest.raises(LoadError, match="is a LoRA adapter, and this needs a whole model"):
        Source.open(original)
    reconfigure(copy, base_model_name_or_path="/elsewhere/base")
    with pytest.raises(
        LoadError, match=r"an adapter of /elsewhere/base, but there is no folder.*--lora-modules"
    ):
        LLM(copy)


@pytest.mark.parametrize(
    "given",
    [
        {"a": "x=1", "b": Path("y")},
        ["a=x=1", " b = y "],
        '{"a": "x=1", "b": "y"}',
        ['{"name": "a", "path": "x=1", "base_model_name": "m"}', {"name": "b", "path": "y"}, "b=y"],
    ],
)
def test_lora_modules_are_spelled_as_vllm_takes_them(given):
    settings = EngineSettings.from_dict({"lora_modules": given, "enable_lora": "true", "max_loras": 1})
    assert settings.to_dict() == {"lora_modules": {"a": "x=1", "b": "y"}, "enable_lora": True}


@pytest.mark.parametrize("given", ["folder", "=x", "a=", ["a=x", "a=y"], {"a": 1}, {"a\n": "x"}])
def test_other_spellings_are_refused(given):
    with pytest.raises(InvalidArgument, match="lora_modules"):
        EngineSettings(lora_modules=given)


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_on_the_hub_is_fetched_once(hub, original, tiny_llama, has_config):  # noqa: F811
    hub.files = {file: Path(original, file).read_bytes() for file in (CONFIG, WEIGHTS)}
    hub.files |= {"config.json": b"{}"} if has_config else {}
    hub.older = {"v1": ("b" * 40, {CONFIG: b"{}", "adapter_model.bin": b"old"})}
    hub.older["b" * 40] = hub.older["v1"]
    assert contents(fetch_adapter(f"hf.co/{NAME}@v1")) == hub.older["v1"][1]
    base, folder = fetch_model(NAME)
    assert (base, contents(folder)) == (Path(tiny_llama), hub.files)
    hub.asked.clear()
    assert (fetch_model(NAME), fetch_adapter(NAME), hub.asked) == ((base, folder), folder, [])
    with pytest.raises(LoadError, match=f"the hub has no {CONFIG}"):
        fetch_adapter("acme/other")


@pytest.mark.parametrize(
    ("fixture", "name", "dropped", "is_rescaled"),
    [
        ("auto-round-awq", "tiny", "autoround_version", True),
        ("auto-round-awq", "tiny-AWQ", None, False),
        ("llm-compressor-packed", "models--org--tiny-AWQ-4bit/snapshots/abc", None, True),
        ("llm-compressor-packed", "awq-and-others/tiny", None, False),
    ],
)
def test_an_adapter_of_the_original_is_refused_where_awq_has_rescaled_the_base(
    tmp_path, fixture, name, dropped, is_rescaled
):
    base = shutil.copytree(copy_fixture(fixture, tmp_path), tmp_path / name)
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"].pop(dropped, None)
    (base / "config.json").write_text(json.dumps(config))
    engine = load_engine(EngineSettings(model=str(base), device="cpu"))
    sizes = {
        key: each for key, each in config.items() if key.startswith(("num_", "hidden_s", "interm", "head_"))
    }
    adapter = Path(write_adapter(write_tiny_checkpoint(tmp_path / "floats", **sizes), tmp_path / "adapter"))
    if is_rescaled:
        assert_refused(engine, adapter, "trained on .*floats, but AWQ has rescaled")
    for trained_on in [str(base), "org/tiny-AWQ"] if is_rescaled else ["org/tiny"]:
        reconfigure(adapter, base_model_name_or_path=trained_on)
        engine.load_adapter("a", str(adapter))
