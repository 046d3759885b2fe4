"""Images on every surface, with each one's own client, against one real server."""

import asyncio
import base64
import json
import subprocess

import numpy as np
import ollama
import openai
import PIL.Image
import pytest

from tests.model_repository import wire
from tests.server.batch.support import openai_row, read_rows, run_job, write_rows
from tests.server.gateway.support import gateway_in_process, openai_client
from tests.support.pictures import data_url, file_of, image_part, png
from tests.support.serving import UPWELL, serve
from tests.support.vision import write_vision_checkpoint
from upwell_client import Client, InvalidArgument
from upwell_engine.images import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_TOTAL_BYTES

MODEL, ASKED, TOKENS = "eyes", "What is it?", 12
GREEDY = {"temperature": 0, "max_tokens": TOKENS}
OLLAMA = {"model": MODEL, "options": {"temperature": 0, "num_predict": TOKENS}}


def in_base64(seed):
    return base64.b64encode(png(seed)).decode()


def said(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": ASKED}]}]


def noise(size, seed=0):
    """A file of just under `size` bytes."""
    pixels = np.random.default_rng(seed).integers(256, size=(size // 3072 - 1, 1024, 3), dtype=np.uint8)
    return file_of(PIL.Image.fromarray(pixels), "BMP")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_vision_checkpoint(tmp_path_factory.mktemp("vision"), max_position_embeddings=4096)
    models = ["llm", "llm_unary", "llm_info", "chat"]
    with serve(folder, "--served-model-name", MODEL, "--log-prompts", models=models, gateway=True) as server:
        yield server
        assert "Traceback" not in server.log and in_base64(1)[40:80] not in server.log


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as client:
        yield client


@pytest.fixture(scope="module")
def answers(server):
    """The `chat` model's, by the seed of the image. No other test passes unless its image arrives."""
    found = {
        seed: wire.generate(server, "chat", messages=json.dumps(said(image_part(seed))), **GREEDY)[
            "text_output"
        ]
        for seed in (1, 2)
    }
    blind = wire.generate(server, "chat", messages=json.dumps(said()), **GREEDY)["text_output"]
    assert len({blind, *found.values()}) == 3
    return found


@pytest.fixture
def photo(tmp_path):
    (path := tmp_path / "my caf\u00e9.png").write_bytes(png(1))
    return path


def test_the_image_tensor(server, client, answers):
    options = {"sampling_parameters": GREEDY, "exclude_input_in_output": True}
    messages = json.dumps(said())
    assert wire.start(server, "chat", messages=messages, image=[in_base64(1)], **options).text() == answers[1]
    prompt = {"text_input": f"<|start|>user\n<image>\n{ASKED}<|end|>\n<|start|>assistant\n"}
    assert wire.start(server, "llm", image=[in_base64(2)], **prompt, **options).text() == answers[2]
    unary = wire.infer(server, "llm_unary", image=[in_base64(2)], **prompt, **options)
    assert unary["text_output"] == [answers[2]]
    echoed = wire.generate(server, "llm", image=in_base64(2), **prompt, **GREEDY)["text_output"]
    assert echoed == prompt["text_input"] + answers[2]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_client_takes_paths_bytes_and_data_urls(server, answers, photo, protocol):
    with Client(getattr(server, f"{protocol}_url")) as client:
        for given in ([photo], str(photo), png(1), [data_url(1)]):
            assert client.chat(ASKED, images=given, **GREEDY).text == answers[1]
        inside = [{"role": "user", "content": ASKED, "images": [photo]}]
        assert client.chat(inside, **GREEDY).text == answers[1]
        pairs = [client.generate("<image><image>", images=[png(a), png(3 - a)], **GREEDY) for a in (1, 2)]
        assert pairs[0].token_ids != pairs[1].token_ids
        for given, cause in [
            ("absent.png", "absent.png, cannot be read"),
            ("http://a.test/b", "fetches none"),
        ]:
            with pytest.raises(InvalidArgument, match=cause):
                client.chat(ASKED, images=given)
        # Messages may be an application's users', so a string in them is never opened.
        with pytest.raises(InvalidArgument, match="reads no path"):
            client.chat([{"role": "user", "content": ASKED, "images": [str(photo)]}])


@pytest.mark.parametrize("seed", [1, 2])
def test_each_dialect(server, http, answers, seed):
    url, expected = server.gateway_url, answers[seed]
    sdk, olla = openai_client(url), ollama.Client(url, trust_env=False)
    reply = sdk.chat.completions.create(model=MODEL, messages=said(image_part(seed)), **GREEDY)
    assert reply.choices[0].message.content == expected
    parts = [{"type": "input_image", "image_url": data_url(seed)}, {"type": "input_text", "text": ASKED}]
    options = {"model": MODEL, "temperature": 0, "max_output_tokens": TOKENS}
    assert sdk.responses.create(input=[{"role": "user", "content": parts}], **options).output_text == expected
    block = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": in_base64(seed)},
    }
    message = http.post(f"{url}/v1/messages", json={"messages": said(block)} | GREEDY).json()
    assert message["content"][0]["text"] == expected
    counted = http.post(f"{url}/v1/messages/count_tokens", json={"messages": said(block)}).json()
    assert counted["input_tokens"] == reply.usage.prompt_tokens
    inside = [{"role": "user", "content": ASKED, "images": [png(seed)]}]
    assert olla.chat(messages=inside, **OLLAMA).message.content == expected
    assert olla.generate(prompt=ASKED, images=[png(seed)], **OLLAMA).response == expected
    raw = f"<|start|>user\n<image>\n{ASKED}<|end|>\n<|start|>assistant\n"
    assert olla.generate(prompt=raw, raw=True, images=[png(seed)], **OLLAMA).response == expected
    assert "vision" in olla.show(MODEL).capabilities


def test_histories_keep_their_images_and_never_show_them(server, client, http, answers):
    url, sdk = f"{server.gateway_url}/conversation", openai_client(server.gateway_url)
    later = [{"role": "assistant", "content": answers[1]}, {"role": "user", "content": "Sure?"}]
    expected = client.chat(said(image_part(1)) + later, **GREEDY).text
    assert expected != client.chat(said() + later, **GREEDY).text

    first = http.post(url, json={"message": ASKED, "images": [in_base64(1)]} | GREEDY).json()
    id = first["session_id"]
    assert http.post(url, json={"message": "Sure?", "session_id": id} | GREEDY).json()["text"] == expected
    assert http.get(f"{url}/{id}").json()["messages"][0] == {"role": "user", "content": f"[image]{ASKED}"}

    parts = [{"type": "input_image", "image_url": data_url(1)}, {"type": "input_text", "text": ASKED}]
    options = {"model": MODEL, "temperature": 0, "max_output_tokens": TOKENS}
    earlier = sdk.responses.create(input=[{"role": "user", "content": parts}], **options)
    assert "base64" not in earlier.model_dump_json()
    assert (
        sdk.responses.create(input="Sure?", previous_response_id=earlier.id, **options).output_text
        == expected
    )


def test_the_window_drops_turns_to_keep_within_the_limit_on_images(client):
    options = {"session_id": "album", "max_tokens": 1}
    dropped = [
        client.chat("?", images=[png(1)] * (MAX_IMAGES // 2), **options).dropped_turns for _ in range(3)
    ]
    assert dropped == [0, 0, 1] and len(client.read_session("album")) == 4


def test_the_whole_path_admits_the_stated_limits(server, http):
    files = [noise(MAX_IMAGE_BYTES), noise(MAX_TOTAL_BYTES - MAX_IMAGE_BYTES, 1)]
    body = {"message": "?", "images": [base64.b64encode(each).decode() for each in files], "max_tokens": 1}
    response = http.post(f"{server.gateway_url}/conversation", json=body)
    assert response.status_code == 200, response.text
    with Client(server.http_url) as client:
        assert client.generate("?", images=files, max_tokens=1).finish_reason == "length"


def test_a_refusal_names_the_cause_and_quotes_no_image(server):
    sdk = openai_client(server.gateway_url)
    for url, cause in [
        ("http://127.0.0.1:9/secret.png", "fetches none"),
        ("/tmp/secret.png", "reads no path"),
        (data_url(1, 400, 300)[:-400], "cut short"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as raised:
            sdk.chat.completions.create(
                model=MODEL, messages=said({"type": "image_url", "image_url": {"url": url}})
            )
        assert "secret" not in raised.value.message and "iVBOR" not in raised.value.message


def test_a_limit_is_named_with_or_without_a_conversation(client):
    client.chat(ASKED, session_id="limits", images=png(1), max_tokens=1)
    for images, cause in [
        ([png(1), bytes(2000)], r"content\[1\].image_url is not an image"),
        (png(1, 201, 1) + bytes(2000), "200 times the other"),
        ([png(1) + bytes(MAX_TOTAL_BYTES // 2)] * 2, "bytes in all"),
    ]:
        for options in ({}, {"tokenize_only": True}, {"session_id": "limits"}):
            with pytest.raises(InvalidArgument, match=cause):
                client.chat(ASKED, images=images, **options)
    assert len(client.read_session("limits")) == 2


def test_the_response_cache_tells_images_apart(server, answers):
    raw = f"<|start|>user\n<image>\n{ASKED}<|end|>\n<|start|>assistant\n"

    async def ask():
        async with gateway_in_process(server.grpc_url, cache_ttl=600) as http:
            for seed in (1, 2, 1):
                for prompt in ({"prompt": ASKED}, {"prompt": raw, "raw": True}):
                    body = OLLAMA | prompt | {"images": [in_base64(seed)], "stream": False}
                    assert (await http.post("/api/generate", json=body)).json()["response"] == answers[seed]

    asyncio.run(ask())


def test_chat_gives_the_servers_reason_as_soon_as_an_image_is_named(server, tmp_path):
    (file := tmp_path / "a.png").write_bytes(bytes(2000))
    command = [*UPWELL, "chat", "--image", file, "--url", server.grpc_url]
    ended = subprocess.run(command, input="", capture_output=True, text=True)
    assert ended.returncode == 1 and "is not an image in one of the formats" in ended.stderr


def test_the_commands(server, answers, photo, upwell_here):
    flags = ["--url", server.grpc_url, "--temperature", "0", "--max-tokens", str(TOKENS)]
    typed = f"{ASKED}\n/reset\n/image '{photo}'\n{ASKED}\n"
    command = [*UPWELL, "chat", "--image", photo, *flags]
    shown = subprocess.run(command, input=typed.encode(), stdout=subprocess.PIPE, check=True).stdout.decode()
    printable = "".join(each for each in answers[1] if each.isprintable())
    assert "".join(each for each in shown if each.isprintable()) == printable * 2
    prompt = f"<|start|>user\n<image>\n{ASKED}<|end|>\n<|start|>assistant\n"
    assert upwell_here("generate", prompt, "--image", photo, *flags).stdout == answers[1] + "\n"


def test_batch_rows(server, answers, photo, tmp_path, upwell_here):
    rows = [
        {"prompt": ASKED, "images": [photo.name]},
        {"messages": said(), "Images": data_url(2)},
        openai_row("/v1/chat/completions", messages=said(image_part(1))),
        {"prompt": ASKED, "images": "absent.png"},
        {"prompt": ASKED, "images": "http://127.0.0.1:9/a.png"},
    ]
    by_path, inline, as_openai, absent, remote = run_job(
        write_rows(tmp_path / "in.jsonl", rows), server.grpc_url, sampling=GREEDY
    )
    assert (by_path["result"]["text"], inline["result"]["text"]) == (answers[1], answers[2])
    assert as_openai["response"]["body"]["choices"][0]["message"]["content"] == answers[1]
    assert "no such file" in absent["error"]["message"] and "fetches none" in remote["error"]["message"]

    (table := tmp_path / "in.csv").write_text(f"prompt,image\n{ASKED},.\\my cafe\u0301.png \n", "utf-8")
    flags = [table, "--url", server.grpc_url, "--max-tokens", TOKENS, "-o"]
    assert "add --images image" in upwell_here("batch", *flags, tmp_path / "blind.jsonl").stderr
    assert upwell_here("batch", *flags, tmp_path / "seen.jsonl", "--images", "image").returncode == 0
    assert read_rows(tmp_path / "seen.jsonl")[0]["result"]["text"] == answers[1]
