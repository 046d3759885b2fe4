"""Requests with images in the engine: prompts, the caches, the tower's thread, and load."""

import functools
import json
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.test_same_tokens import alone_and_cold
from tests.support.checkpoints import CHAT_TEMPLATE, write_tiny_checkpoint
from tests.support.engines import Driver, random_request, run_in_a_crowd, steady_clock
from tests.support.pictures import file_of, image_part, picture, png
from tests.support.vision import write_vision_checkpoint
from upwell_engine import LLM, SamplingParams
from upwell_engine.chat.messages import Chat
from upwell_engine.errors import ContextLengthExceeded, InvalidArgument, LoadError, Overloaded
from upwell_engine.loading import load_engine
from upwell_engine.request import Request
from upwell_engine.runtime import image_queue
from upwell_engine.settings import EngineSettings

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": 0}
ROW_BYTES = 64 * 4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name="llava": write_vision_checkpoint(tmp_path_factory.mktemp(name), name))


def start(folder, **settings):
    return load_engine(
        EngineSettings(model=str(folder), device="cpu", **{"max_num_batched_tokens": 64} | settings)
    )


@pytest.fixture
def engine(checkpoint):
    return start(checkpoint())


def asking(*parts, role="user"):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return Chat([{"role": role, "content": content}])


def spelled(engine, prompt, images=()):
    ids = engine.processor.prepare(Request("a", prompt, SamplingParams(), images=images)).prompt
    return engine.tokenizer.decode(ids, skip_special_tokens=False).replace("<image>" * 16, "#")


def hold_the_tower(engine):
    """Each image then waits for a release of the second semaphore, and releases the first as it begins."""
    began, may_end, encode = threading.Semaphore(0), threading.Semaphore(0), engine.images._encode

    def held(image):
        began.release()
        assert may_end.acquire(timeout=60)
        return encode(image)

    engine.images._encode = held
    return began, may_end


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_vl", "qwen3_5", "idefics3"])
def test_the_same_tokens_under_any_load(checkpoint, family, monkeypatch):
    rng, folder = random.Random(0), checkpoint(family)
    quiet, requests = start(folder, speculative="none", max_num_batched_tokens=512), []
    stems = [("abab" * 9, image_part(1, 40, 30)), (image_part(2, 16, 56), "ab" * 9, image_part(1, 40, 30))]
    for _ in range(14):
        _, params = random_request(rng, 1, [[0]])
        more = rng.choice([(), (image_part(rng.randrange(3), 24, 24),)])
        parts = (*rng.choice(stems), *more, "ab" * rng.randrange(9)) if rng.random() < 0.8 else ("abab" * 9,)
        requests.append((asking(*parts), params))
    alone = [alone_and_cold(quiet, *request) for request in requests]
    longest = max(len(quiet.processor.prompt_ids(chat, SamplingParams())) for chat, _ in requests)
    preemptions = hits = 0
    for budget, ahead, cache in [(7, False, 1), (50, True, 0), (300, False, 1)]:
        settings = {"num_kv_blocks": longest // 16 + 6, "max_num_seqs": 5, "image_cache_gb": cache}
        engine = start(
            folder, max_num_batched_tokens=budget, speculative="none" if ahead else "ngram", **settings
        )
        engine._plan_ahead = ahead
        if engine._speculator:
            engine._speculator._clock = steady_clock()
        for index, answer in run_in_a_crowd(engine, requests, rng).items():
            assert answer == alone[index], (budget, index)
        preemptions += engine.stats().preemptions
        hits += engine.stats().prefix_cache_hit_tokens
        assert not any(entry.holders for entry in engine.images._entries.values())
    assert preemptions and hits


def test_images_that_attend_both_ways_take_turns_at_a_small_pool_of_windowed_pages(checkpoint):
    folder, chats = checkpoint("gemma4"), [asking("a" * 70, image_part(seed), "b" * 40) for seed in range(4)]
    alone = [Driver(start(folder)).run(chat, **GREEDY) for chat in chats]
    engine = start(folder, max_num_seqs=4)
    windows = engine.scheduler.windows
    windows.pool = type(windows.pool)(8)
    driver = Driver(engine)
    for chat in chats:
        driver.submit(chat, **GREEDY)
    driver.finish()
    assert list(driver.answers.values()) == alone
    windows.pool = type(windows.pool)(7)
    with pytest.raises(InvalidArgument, match="need 8 KV pages at once"):
        driver.submit(chats[0], **GREEDY)


def test_a_draft_model_changes_no_token(checkpoint):
    chat, folder = asking(image_part(), "ab"), checkpoint("qwen2_vl")
    drafted = start(folder, speculative=folder)
    drafted._speculator._clock = steady_clock()
    params = GREEDY | {"max_tokens": 30}
    assert Driver(drafted).run(chat, **params) == Driver(start(folder, speculative="none")).run(
        chat, **params
    )
    assert drafted.stats().drafted_tokens


def test_a_repeated_image_is_not_encoded_again_and_hits_the_prefix_cache(engine):
    def ask(seed, question):
        before = engine.stats().prefix_cache_hit_tokens
        answer = Driver(engine).run(asking("a" * 12, image_part(seed), "b" * 16, question), **GREEDY)
        return answer, engine.stats().prefix_cache_hit_tokens - before, engine.images.encoded_images

    first, other, again = ask(1, "?"), ask(2, "?"), ask(1, "?")
    assert [each[1:] for each in (first, other, again, ask(1, "!"))] == [(0, 1), (16, 2), (64, 2), (48, 2)]
    assert again[0] == first[0] != other[0]


def test_the_same_pixel_bytes_in_another_shape_and_bare_image_tokens_share_no_page(engine):
    raw, driver = picture(0, 30, 150).tobytes(), Driver(engine)
    shapes = [[file_of(PIL.Image.frombytes("RGB", size, raw))] for size in [(30, 150), (150, 30)]]
    answers = [driver.run("<image>" * 16 + "a" * 20, **GREEDY)]
    answers += [driver.run("<image>" + "a" * 20, images=images, **GREEDY) for images in shapes]
    assert engine.stats().prefix_cache_hit_tokens == 0 and engine.images.encoded_images == 2
    assert answers[0] != answers[1] != answers[2]


@pytest.mark.parametrize("is_special", [True, False])
def test_a_placeholder_typed_beside_an_image_stays_text(checkpoint, tmp_path, is_special):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    if not is_special:
        spec, config = (json.loads((tmp_path / f"tokenizer{x}.json").read_text()) for x in ("", "_config"))
        spec["added_tokens"][-1]["special"] = False
        del config["extra_special_tokens"]
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    engine, chat = start(tmp_path), asking("is <image> this? ", image_part())
    assert engine.processor.prompt_ids(chat, SamplingParams()).count(engine.tokenizer.images.token) == 16
    assert spelled(engine, chat) == "<|start|>user\nis <image> this? #\n<|end|>\n<|start|>assistant\n"


def test_an_image_goes_in_as_text_where_the_template_has_no_place_for_it(checkpoint):
    engine = start(checkpoint(), chat_template=CHAT_TEMPLATE)
    assert spelled(engine, asking("a", image_part(), role="tool")).startswith("<|start|>tool\na#<|end|>")


def test_a_text_prompt_and_its_token_ids_hold_a_placeholder_for_each_image(engine):
    images, token = [png(1), png(2)], engine.tokenizer.images.token
    assert spelled(engine, "a<image>b<image>", images) == "a#b#"
    assert spelled(engine, "a", images) == "##a"
    assert spelled(engine, [token] * 2, images) == spelled(engine, [token] * 32, images) == "##"
    for prompt in ("a<image>", [token]):
        with pytest.raises(InvalidArgument, match="needs one <image>, but the prompt has 1 for 2 images"):
            spelled(engine, prompt, images)


def test_images_count_towards_the_context_and_are_never_cut(checkpoint):
    driver = Driver(engine := start(checkpoint(), max_model_len=48))
    for count in (3, 20):
        with pytest.raises(ContextLengthExceeded, match="limit is 48 tokens"):
            driver.submit(asking(*[image_part()] * count))
    with pytest.raises(InvalidArgument, match="cannot cut an image"):
        driver.submit("<image>a", images=[png()], truncate_prompt_tokens=10)
    cut = driver.run("bbb<image>a", images=[png()], truncate_prompt_tokens=17, **GREEDY)
    assert cut == driver.run("<image>a", images=[png()], **GREEDY)
    history = asking(image_part())
    assert engine.tokenizer.render(history.with_messages(history.messages * 101), 10**6) is None


def test_streams_go_on_while_an_image_is_encoded_and_a_waiting_request_can_end(engine):
    (began, may_end), driver = hold_the_tower(engine), Driver(engine)
    kept, cancelled = (driver.submit(asking(image_part(seed)), **GREEDY) for seed in (1, 2))
    late, text = driver.submit(asking(image_part(3)), timeout=0.05), driver.submit("a", **GREEDY)
    assert began.acquire(timeout=60)
    engine.cancel(cancelled)
    while not (driver.answers[text].done and driver.answers[late].done):
        driver.step()
    assert driver.answers[late].failure.code == "DEADLINE_EXCEEDED"
    assert not engine.wait(0) and engine.stats().waiting_requests == 1
    may_end.release()
    driver.finish()
    assert len(driver.answers[kept].tokens[0]) == 4 and engine.images.encoded_images == 1


def test_tenants_take_turns_at_the_tower(engine):
    (began, may_end), driver = hold_the_tower(engine), Driver(engine)
    many = driver.submit(asking(*map(image_part, range(5))), tenant="a", max_tokens=1)
    assert began.acquire(timeout=60)
    one = driver.submit(asking(image_part(9)), tenant="b", max_tokens=1)
    may_end.release(2)
    while not driver.answers[one].done:
        assert engine.wait(60)
        driver.step()
    assert not driver.answers[many].done
    may_end.release(4)
    driver.finish()


def test_encoded_images_stay_within_their_memory(checkpoint):
    budget = 2 * 16 * ROW_BYTES
    driver = Driver(engine := start(checkpoint(), image_cache_gb=budget / 2**30))
    for seed in range(8):
        driver.submit(asking(image_part(seed)), **GREEDY)
    while len(driver.finish_order) < 8:
        assert engine.wait(60)
        driver.step()
        entries = list(engine.images._entries.values())
        assert sum(entry.encoded.rows.nbytes for entry in entries if entry.encoded) <= budget
    assert not driver.run(asking(*map(image_part, range(3))), **GREEDY).failure
    assert len(engine.images._entries) == 2


def test_waiting_files_are_bounded_and_one_tenant_leaves_room_for_others(engine, monkeypatch):
    monkeypatch.setattr(image_queue, "MOST_WAITING_BYTES", 2 * len(png()))
    (_, may_end), driver = hold_the_tower(engine), Driver(engine)
    ask = functools.partial(driver.submit, "<image>", images=[png()], max_tokens=1)
    ask(tenant="a"), ask(tenant="a")
    with pytest.raises(Overloaded, match="too many images are waiting"):
        ask(tenant="a")
    ask(tenant="b")
    may_end.release()
    driver.finish()
    assert not driver.answers[ask(tenant="a")].failure


def test_a_damaged_image_and_a_failing_tower_harm_only_their_own_request(engine):
    driver, encode = Driver(engine), engine.images._encode
    with pytest.raises(InvalidArgument, match=r"images\[0\] is damaged"):
        driver.submit("<image>", images=[png()[:-40]])
    engine.images._encode = lambda image: encode(image) if image.data == png(1) else 1 / 0
    bad, good = (driver.submit("<image>", images=[png(seed)], **GREEDY) for seed in (0, 1))
    driver.finish()
    assert "ZeroDivisionError" in driver.answers[bad].failure.message and not driver.answers[good].failure
    assert [bool(entry.encoded) for entry in engine.images._entries.values()] == [True]


def change_tensors(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        changed = {
            name: change(name, tensor) if "vision" in name or "projector" in name else tensor
            for name, tensor in tensors.items()
        }
        save_file({k: v for k, v in changed.items() if v is not None}, folder / "model.safetensors")

    return damage


def as_type(name):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"model_type": name}))

    return damage


@pytest.mark.filterwarnings("ignore:llava runs through transformers")
@pytest.mark.parametrize(
    ("damage", "settings", "reason"),
    [
        (lambda folder: write_tiny_checkpoint(folder), {}, "reads only text$"),
        (id, {"language_model_only": True}, "--language-model-only"),
        (id, {"model_impl": "transformers"}, "runs through transformers"),
        (as_type("vipllava"), {}, "gemma3, .* and not for vipllava"),
        (
            lambda folder: [x.unlink() for x in folder.glob("*processor_config.json")],
            {},
            "no preprocessor_config",
        ),
        (
            lambda folder: (folder / "preprocessor_config.json").write_text("{"),
            {},
            "processor cannot be loaded",
        ),
        (change_tensors(lambda name, tensor: None), {}, "has no vision tower"),
        (change_tensors(lambda name, tensor: tensor.to(torch.int8)), {}, "is quantised"),
        (change_tensors(lambda name, x: None if "fc1" in name else x), {}, "tower cannot be loaded: .*fc1"),
    ],
)
def test_a_model_that_cannot_read_images_says_why_and_serves_text(
    checkpoint, tmp_path, damage, settings, reason
):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    damage(tmp_path)
    llm = LLM(tmp_path, device="cpu", **settings)
    with pytest.raises(InvalidArgument, match=reason):
        llm.generate([asking(image_part())], use_tqdm=False)
    assert llm.generate("a", SamplingParams(**GREEDY), use_tqdm=False)[0].outputs[0].finish_reason == "length"
    assert ("vision" in llm._engine.info.capabilities) == ("cannot be loaded" in reason)


def test_a_gguf_file_says_why_it_reads_no_image():
    engine = start(Path(__file__).parent / "formats/fixtures/llama-quantize/model.gguf")
    with pytest.raises(InvalidArgument, match="no vision tower for a GGUF file"):
        spelled(engine, "a", [png()])


@pytest.mark.parametrize("family", ["llava", "gemma4", "qwen3_5"])
def test_a_model_that_is_quantised_as_it_loads_reads_images(checkpoint, family):
    llm = LLM(checkpoint(family), device="cpu", quantization="int8")
    one, other = llm.generate([asking(image_part(seed)) for seed in (1, 2)], SamplingParams(**GREEDY))
    assert one.outputs != other.outputs


def test_text_loads_neither_the_processor_nor_the_tower(checkpoint):
    script = (
        "import sys, upwell_engine;"
        "upwell_engine.LLM(sys.argv[1], device='cpu').generate('a');"
        "late = 'vision.tower', 'vision.processor', 'modeling_llava';"
        "assert not [name for name in sys.modules if name.endswith(late)]"
    )
    subprocess.run([sys.executable, "-c", script, checkpoint()], check=True)


def test_the_processors_settings_can_be_replaced(checkpoint):
    folder = checkpoint("qwen2_vl")
    own, fewer = start(folder), start(folder, mm_processor_kwargs='{"max_pixels": 256}')
    counts = [spelled(each, "", [png(0, 64, 64)]).count("image_pad") for each in (own, fewer)]
    assert counts == [64, 4] and own.info.revision != fewer.info.revision
    with pytest.raises(LoadError, match=r"has max_pixel, but the settings are .*max_pixels"):
        start(folder, mm_processor_kwargs={"max_pixel": 256})


def test_the_offline_api_takes_images_as_vllm_does(checkpoint):
    llm, params = LLM(Path(checkpoint()), device="cpu"), SamplingParams(**GREEDY)
    given = [picture(1), png(1), [png(1)], *map(picture, range(2, 12))]
    results = llm.generate([{"prompt": "a<image>", "multi_modal_data": {"image": x}} for x in given], params)
    assert results[0].outputs == results[1].outputs == results[2].outputs != results[3].outputs
    assert {result.num_prompt_tokens for result in results} == {17}
    with pytest.raises(InvalidArgument, match="video is not supported"):
        llm.generate({"prompt": "a", "multi_modal_data": {"video": []}})
