"""Each family that reads images against transformers, with its processor, on tiny random checkpoints."""

import functools
import json
import shutil
from pathlib import Path

import peft
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.pictures import image_part, picture
from tests.support.vision import KINDS, write_vision_checkpoint
from upwell_engine import LLM, SamplingParams
from upwell_engine.chat.messages import Chat
from upwell_engine.models.config import read_architecture
from upwell_engine.models.vision.config import PROCESSORS
from upwell_engine.models.vision.processor import Processor
from upwell_engine.runtime import devices

SIZES = [(1, 40, 30), (2, 24, 56), (3, 3, 1)]
SCORED = SamplingParams(max_tokens=6, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)


def conversation(image):
    first, second, third = (image(*size) for size in SIZES)
    look, compare = (
        {"type": "text", "text": text} for text in ("Look at this, and take your time: ", " and?")
    )
    return [
        {"role": "user", "content": [look, first, second]},
        {"role": "assistant", "content": "I see."},
        {"role": "user", "content": [third, compare]},
    ]


def expected(folder, conversation=conversation):
    """The prompt's ids, and the tokens and logprobs of transformers' `generate`."""
    network = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
    processor = Processor(Path(folder), read_architecture(Path(folder)).vision, {})._processor
    pictures = []
    messages = conversation(lambda *size: pictures.append(picture(*size)) or {"type": "image"})
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = processor(images=[pictures], text=[text], return_tensors="pt")
    options = {"do_sample": False, "eos_token_id": None, "max_new_tokens": SCORED.max_tokens}
    if network.config.model_type == "gemma4_unified":
        # Only then does transformers keep its full layers causal, as it says that it does and as in Gemma 4.
        options["cache_implementation"] = "static"
    made = network.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    best = torch.cat(made.logits).log_softmax(1).max(1)
    return inputs["input_ids"][0].tolist(), best.indices.tolist(), best.values.tolist()


def assert_matches(folder, reference=None, **settings):
    ids, tokens, logprobs = reference or expected(folder)
    settings = {"device": "cpu", "kv_cache_dtype": "float32", "max_num_batched_tokens": 27} | settings
    (result,) = LLM(folder, **settings).generate([Chat(conversation(image_part))], SCORED, use_tqdm=False)
    assert [each[0].token_id for each in result.prompt_logprobs[1:]] == ids[1:]
    assert result.outputs[0].token_ids == tokens
    assert [each[0].logprob for each in result.outputs[0].logprobs] == pytest.approx(logprobs, abs=2e-4)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = write_vision_checkpoint(tmp_path_factory.mktemp(family), family)
        return folder, expected(folder)

    return write


def test_every_family_has_a_checkpoint_here():
    assert KINDS.keys() == PROCESSORS.keys()


@pytest.mark.parametrize("family", KINDS)
def test_it_matches_transformers(written, family):
    assert_matches(*written(family))


@pytest.mark.filterwarnings("ignore:running on the slow reference path")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_on_the_reference_kernels(written, family, monkeypatch):
    monkeypatch.setattr(devices, "unavailable_reason", lambda: "the test wants it")
    assert_matches(*written(family))


def test_in_tensor_parallel(written):
    assert_matches(*written("qwen3_vl"), tensor_parallel_size=2)


def test_a_gemma_4_whose_images_attend_one_way(tmp_path):
    assert_matches(write_vision_checkpoint(tmp_path, "gemma4", use_bidirectional_attention=None))


def test_experts_that_are_stored_turned_as_qwen_publishes_them(tmp_path, written):
    write_vision_checkpoint(tmp_path, "qwen3_vl_moe")
    tensors = load_file(tmp_path / "model.safetensors")
    stacked = [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    assert stacked
    save_file(tensors | {x: tensors[x].mT.contiguous() for x in stacked}, tmp_path / "model.safetensors")
    assert_matches(tmp_path, written("qwen3_vl_moe")[1])


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "llava"])
def test_files_as_transformers_5_saves_them(tmp_path, written, family):
    """The image processor's settings lie within the processor's."""
    shutil.copytree(written(family)[0], tmp_path, dirs_exist_ok=True)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    shutil.copy(Path(written(family)[0], "tokenizer.json"), tmp_path)
    inner, outer = (tmp_path / f"{prefix}processor_config.json" for prefix in ("pre", ""))
    nested = {"image_processor": json.loads(inner.read_text()), "video_processor": {"fps": 2}}
    outer.write_text(json.dumps(json.loads(outer.read_text()) | nested))
    inner.unlink()
    assert_matches(tmp_path, written(family)[1])


def test_with_a_lora_adapter(tmp_path):
    base = write_vision_checkpoint(tmp_path / "base", "qwen2_vl")
    network = transformers.AutoModelForImageTextToText.from_pretrained(base)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(network, lora)).save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(merged := shutil.copytree(base, tmp_path / "merged"))
    assert_matches(tmp_path / "adapter", expected(merged))


def test_a_quantised_language_model_with_a_tower_in_floats(tmp_path):
    file = Path(write_vision_checkpoint(tmp_path, "llava"), "model.safetensors")
    tensors, config = load_file(file), json.loads((tmp_path / "config.json").read_text())
    names = [name for name in tensors if "language_model" in name and name.endswith("_proj.weight")]
    codes = {name: tensors[name].to(torch.float8_e4m3fn) for name in names}
    save_file(tensors | {name: codes[name].float() for name in names}, file)
    reference = expected(tmp_path)
    save_file(tensors | codes | {f"{name}_scale": torch.ones(1) for name in names}, file)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "fp8"}})
    )
    with pytest.warns(RuntimeWarning, match="converted 14 matrices"):
        assert_matches(tmp_path, reference)


@pytest.mark.slow
def test_real_weights_tell_colours_apart():
    llm = LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False})
    prompt = "<|im_start|>User:<image>What colour is this?<end_of_utterance>\nAssistant:"
    images = [PIL.Image.new("RGB", (64, 64), colour) for colour in ("red", "blue")]
    prompts = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
    red, blue = llm.generate(prompts, SamplingParams(max_tokens=8, temperature=0), use_tqdm=False)
    assert "red" in red.text.lower() and "blue" in blue.text.lower()
