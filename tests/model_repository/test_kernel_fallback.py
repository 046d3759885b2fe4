"""A part that failed its self-check shows in the real server's log and metrics."""

import pytest

from tests.support.serving import serve, wait_for

# Only a GPU has a self-check, so the engine's process is handed the outcome of one as it starts.
FAILED_CHECK = """
import sys

if "upwell_server.engine_process" in sys.orig_argv:
    from dataclasses import replace

    from upwell_engine.runtime import loader

    place = loader.place_on_cpu
    loader.place_on_cpu = lambda *given: replace(place(*given), fallbacks={"attention": "ptxas said no"})
"""


@pytest.mark.slow
def test_a_fallback_is_logged_with_its_reason_and_has_a_metric(tiny_llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAILED_CHECK)
    with serve(tiny_llama, "--device=cpu", models=["llm"], env={"PYTHONPATH": str(tmp_path)}) as server:
        assert "attention failed the self-check and fell back to plain PyTorch: ptxas said no" in server.log
        wait_for(lambda: server.metric("llm_kernel_fallback", part="attention") == 1)
        assert server.metric("llm_kernel_fallback") == 1
