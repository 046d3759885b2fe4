"""Jobs, workers and commands that name an adapter, or one of several LLMs."""

import subprocess

import huggingface_hub
import pytest

from tests.server.batch.support import SHORT, openai_row, read_rows, run_job, upwell, write_rows
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.redis_server import redis_server
from tests.support.serving import UPWELL, serve
from upwell_client import Client, Tasks
from upwell_client.task_store import TaskStore
from upwell_engine.settings import EngineSettings
from upwell_server.batch.errors import BatchError
from upwell_server.batch.local import Local
from upwell_server.batch.submitter import Submitter

PROMPT = "Once upon a time"
GREEDY = SHORT | {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    return [write_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("models") / "other", num_hidden_layers=1)


@pytest.fixture(scope="module")
def server(tiny_llama, other, adapters):
    with serve(tiny_llama, other, "--lora-modules", f"sql={adapters[0]}", gateway=True) as server:
        yield server


@pytest.fixture(scope="module")
def texts(server):
    with Client(server.grpc_url) as client:
        options = {"base": {}, "sql": {"lora_name": "sql"}, "other": {"model": "other"}}
        found = {name: client.generate(PROMPT, **each, **GREEDY).text for name, each in options.items()}
    assert len(set(found.values())) == 3
    return found


def completion(model):
    return openai_row("/v1/completions", prompt=PROMPT, model=model)


def test_rows_choose_their_adapter(server, texts, tiny_llama, other, tmp_path):
    rows = [{"prompt": PROMPT, "LoRA name": name} for name in ("sql", "", "sq")]
    rows += map(completion, ["sql", str(tiny_llama), "sq", str(other)])
    tuned, plain, slip, *as_openai = run_job(
        write_rows(tmp_path / "in.jsonl", rows), server.grpc_url, sampling=GREEDY
    )
    assert (tuned["result"]["text"], tuned["result"]["adapter"]) == (texts["sql"], "sql")
    assert plain["result"]["text"] == texts["base"] and "adapter" not in plain["result"]
    bodies = [each["response"]["body"] for each in as_openai[:2]]
    assert [(each["model"], each["choices"][0]["text"]) for each in bodies] == [
        ("sql", texts["sql"]),
        (str(tiny_llama), texts["base"]),
    ]
    assert all("no adapter named 'sq'" in each["error"]["message"] for each in (slip, as_openai[2]))
    assert "see --model" in as_openai[3]["error"]["message"]


@pytest.mark.parametrize("name", ["sql", "other"])
def test_commands_take_a_name(server, texts, upwell_here, tmp_path, name):
    flags = ["--url", server.http_url, "--model", name, "--max-tokens", 12, "--temperature", 0]
    assert upwell_here("generate", PROMPT, "--ignore-eos", *flags).stdout == texts[name] + "\n"
    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": PROMPT} | GREEDY]), tmp_path / "out"
    assert upwell_here("batch", source, "-o", output, *flags).returncode == 0
    assert read_rows(output)[0]["result"]["text"] == texts[name]
    command = [*UPWELL, "chat", "--session", name, *map(str, flags)]
    subprocess.run(command, input=b"Hi\n", stdout=subprocess.DEVNULL, check=True)
    with Client(server.grpc_url) as client:
        model, adapter = ("other", None) if name == "other" else ("chat", name)
        expected = client.chat("Hi", model=model, lora_name=adapter, max_tokens=12, temperature=0).text
        assert client.read_session(name, model=model)[1]["content"] == expected


def test_an_unknown_name_is_refused_at_once_with_those_that_there_are(server, upwell_here, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": PROMPT}])
    for command in (["generate", PROMPT], ["batch", source, "-o", tmp_path / "out"]):
        ended = upwell_here(*command, "--url", server.grpc_url, "--model", "sq")
        assert (
            ended.returncode == 1
            and "no LLM or adapter called 'sq'" in ended.stderr
            and ", sql" in ended.stderr
        )


def test_tgis_adapter_id_is_a_name_and_never_a_path(server, texts, adapters):
    client = huggingface_hub.InferenceClient(server.gateway_url)
    assert client.text_generation(PROMPT, adapter_id="sql", max_new_tokens=12) == texts["sql"]
    with pytest.raises(huggingface_hub.errors.ValidationError, match="there is no LLM called"):
        client.text_generation(PROMPT, adapter_id=adapters[1])


def test_workers_answer_for_their_own_llm_and_its_adapters(server, texts, tiny_llama, other, tmp_path):
    with (
        redis_server() as redis,
        upwell("worker", "--url", server.grpc_url, "--redis", redis.url),
        upwell("worker", "--url", server.grpc_url, "--redis", redis.url, "--model", other),
    ):
        for model, options, name in [(tiny_llama, {"lora_name": "sql"}, "sql"), (other, {}, "other")]:
            with Tasks(redis.url, model=str(model)) as tasks:
                assert (
                    tasks.wait(tasks.submit(PROMPT, **options, **GREEDY), 120).result["text"] == texts[name]
                )
        source = write_rows(tmp_path / "in.jsonl", [{"prompt": PROMPT, "lora_name": "sql"}])
        for _ in ("run", "confirmed"):
            (row,) = run_job(
                source, Submitter(TaskStore(redis.url), 600, 60, str(tiny_llama)), sampling=GREEDY
            )
            assert row["result"]["text"] == texts["sql"]


def test_a_job_never_mixes_the_answers_of_replaced_weights(tiny_llama, adapters, tmp_path):
    def engine(kind=Local, **modules):
        return kind(EngineSettings(model=tiny_llama, lora_modules=modules or None))

    class Replaced(Local):
        """While the second row is being answered."""

        async def complete(self, request):
            completion = await super().complete(request)
            if request.prompt == "second":
                self._engine.load_adapter("sql", adapters[1])
            return completion

        async def refresh(self):
            self.info["adapters"] = dict(self._engine.info.adapters)

    rows = [
        {"prompt": "first", "lora_name": "sql", "max_tokens": 1},
        {"prompt": "second", "lora_name": "sql"},
    ]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    with pytest.raises(BatchError, match=r"other weights for the adapter sql(?s:.*)1 of 2 rows"):
        run_job(source, engine(Replaced, sql=adapters[0]), sampling=GREEDY)
    for modules, cause in [
        ({"sql": adapters[1]}, "other weights for the adapter sql"),
        ({}, "sql, which is gone"),
    ]:
        with pytest.raises(BatchError, match=cause):
            run_job(source, engine(**modules), sampling=GREEDY)
    assert len(read_rows(output)) == 1
    finished = run_job(source, engine(sql=adapters[0], unused=adapters[1]), sampling=GREEDY)
    assert len({row["result"]["adapter_revision"] for row in finished}) == 1 and len(finished) == 2
