"""Renamed copies of the `llm` folder that are there from the start, of this release and of the last."""

import json
import shutil
from pathlib import Path

import pytest

from tests.server.several.support import continuation, expected, on_triton
from tests.support.adapters import peft_model, write_adapter
from tests.support.checkpoints import byte_tokenizer, write_tiny_checkpoint
from tests.support.serving import serve
from upwell_server.triton.packaged import packaged_repository

RELEASED = Path(__file__).parents[2] / "released/samples/copied"


@pytest.mark.slow
def test_they_divide_the_memory_and_each_serves_its_own_model(tiny_llama, tmp_path):
    other = write_tiny_checkpoint(tmp_path / "other", seed=1)
    adapter = write_adapter(other, tmp_path / "adapter")
    copies = {
        "new": (packaged_repository(), {"model": tiny_llama}),
        "old": (RELEASED, {"model": other, "enable_lora": "true"}),
    }
    for name, (source, settings) in copies.items():
        copy = shutil.copytree(source / "llm", tmp_path / "models" / name)
        (copy / "1/model.json").write_text(json.dumps(settings))
        config = copy / "config.pbtxt"
        config.write_text(config.read_text().replace('name: "llm"', f'name: "{name}"'))
    (tmp_path / "models/old/1/multi_lora.json").write_text(json.dumps({"a": adapter}))
    with serve("--no-llm", "--model-repository", tmp_path / "models") as server:
        assert [on_triton(server, name) for name in ("new", "old")] == [expected(tiny_llama), expected(other)]
        tuned = continuation(peft_model(other, adapter), byte_tokenizer())
        assert on_triton(server, "old", lora_name="a") == tuned != expected(other)
        environment = server.process_with("bin/tritonserver").environ()
        assert list(json.loads(environment["UPWELL_MEMORY_SHARES"]).values()) == pytest.approx([0.5, 0.5])
