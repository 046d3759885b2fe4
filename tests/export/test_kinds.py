import http.server
import json
import subprocess
import sys
import threading
from functools import partial

import huggingface_hub
import pytest

from tests.export.ensembles import MINILM, MS_MARCO
from tests.export.sources import SST2
from tests.support.checkpoints import DISTILGPT2
from upwell_export import ExportError, export
from upwell_export.kinds import detect_task
from upwell_export.sentence_config import read_sentence_config

PUBLISHED = {
    MINILM: "embed",
    MS_MARCO: "rerank",
    SST2: "classify",
    DISTILGPT2: "generate",
    "microsoft/resnet-50": "classify-image",
    "timm/resnet18.a1_in1k": "classify-image",
    "facebook/dinov2-small": None,
    "openai/whisper-tiny": None,
}


def test_published_models_are_told_apart_and_then_known_without_the_hub(monkeypatch):
    assert {model: detect_task(model) for model in PUBLISHED} == PUBLISHED

    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("This would retry."))
    assert {model: detect_task(model) for model in PUBLISHED} == PUBLISHED


@pytest.mark.parametrize("status", [404, 429, 503])
def test_a_busy_hub_is_not_taken_for_a_checkpoint_without_modules(monkeypatch, tmp_path, status):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        download = partial(huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        try:
            if status == 404:
                assert read_sentence_config("org/model").modules is None
            else:
                with pytest.raises(ExportError, match=f"answered {status} for modules.json"):
                    read_sentence_config("org/model")
        finally:
            hub.shutdown()


@pytest.mark.parametrize(
    ("files", "task"),
    [
        ({}, "generate"),
        ({"modules.json": [{}]}, "embed"),
        (
            {"modules.json": [{}], "config_sentence_transformers.json": {"model_type": "CrossEncoder"}},
            "rerank",
        ),
    ],
)
def test_a_decoder_is_what_its_modules_make_it(tmp_path, files, task):
    for name, content in (files | {"config.json": {"architectures": ["Qwen3ForCausalLM"]}}).items():
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    assert detect_task(str(tmp_path)) == task


def test_gguf_is_a_language_model_and_asking_loads_no_torch(tmp_path):
    script = (
        "import sys; from upwell_export.kinds import detect_task;"
        "print(*map(detect_task, sys.argv[1:]), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "org/model:Q4_K_M", "org/model/a.gguf", tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["generate"] * 3 + ["False"]


@pytest.mark.parametrize(
    ("model", "kind"), [("facebook/dinov2-small", "Dinov2Model"), ("openai/whisper-tiny", "WhisperFor")]
)
def test_another_kind_is_refused_in_one_line(repository, model, kind):
    with pytest.raises(ExportError, match=f"^{model} is a {kind}[^\n]*$"):
        export(model, name="model", repository=repository)
    assert not repository.exists()
