import json
import shutil
from contextlib import closing

import pytest

from tests.server.batch.support import (
    SHORT,
    assert_all_answered,
    count_lines,
    numbered,
    run_job,
    upwell,
    write_rows,
)
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.serving import wait_for
from upwell_client.task_store import Model
from upwell_engine.settings import EngineSettings
from upwell_server.batch.errors import BatchError
from upwell_server.batch.local import Local
from upwell_server.batch.output import Output
from upwell_server.batch.recipe import Recipe
from upwell_server.batch.rows import Rows
from upwell_server.batch.source import Source


@pytest.fixture
def url(tiny_server):
    return tiny_server.grpc_url


@pytest.fixture
def begun(url, tmp_path):
    """The input, output and progress file of a job that has written two rows of three."""
    source, output = numbered(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    run_job(source, url)
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:2]))
    return source, output, tmp_path / "out.jsonl.progress"


def assert_refused(cause, source, output, url, **recipe):
    before = output.read_bytes()
    with pytest.raises(BatchError, match=cause):
        run_job(source, url, output, **recipe)
    assert output.read_bytes() == before


def test_a_killed_job_resumes_with_no_row_lost_or_doubled(url, tmp_path):
    given = [{"id": number, "prompt": f"row {number}", "max_tokens": 8} for number in range(300)]
    # The last row is slow, so that even a fast machine is killed mid-job.
    given[-1] |= {"max_tokens": 1000, "sampling_parameters": {"ignore_eos": True}}
    source, output = write_rows(tmp_path / "in.jsonl", given), tmp_path / "out.jsonl"
    # Unseeded answers would differ if a written row were asked again.
    command = ["batch", source, "-o", output, "--url", url, "--temperature", 1]
    with upwell(*command):
        wait_for(lambda: count_lines(output))
    kept = output.read_bytes().rpartition(b"\n")[0]
    assert count_lines(output) < 300
    with upwell(*command) as process:
        assert process.wait(120) == 0
        assert "Resuming after row" in process.log() and "300 answered" in process.log()
    assert output.read_bytes().startswith(kept)
    assert_all_answered(output, 300)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.tsv"])
def test_an_output_cut_at_any_byte_resumes_to_the_same_file(tmp_path, name):
    path = tmp_path / name
    given = write_rows(tmp_path / "in.jsonl", [{"prompt": 'é\n"'}, "broken", "{}", '{"prompt": "b"}'])

    def finish(rows):
        with closing(Output(path)) as output:
            remaining = output.resume(rows, "digest", {}, set())
            if not output.model:
                output.record_model(Model("m", "1"))
            for row in remaining:
                answered = {"result": {"text": '猫"\r\n"\n,'}}
                output.write(row, answered if row.kept.line % 3 == 1 else {"error": {}})
            return output.written, output.failed, path.read_bytes()

    with closing(Source(given, ["prompt"])) as source:
        rows = Rows(source, Recipe())
        expected = finish(rows)
        assert expected[:2] == (4, 2)
        for cut in range(len(whole := expected[2])):
            path.write_bytes(whole[:cut] + b"\0" * (cut % 3))
            assert finish(rows) == expected


def test_a_table_that_was_edited_is_refused_and_left_whole(url, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 3), tmp_path / "out.csv"
    run_job(source, url, output)
    whole = output.read_bytes()
    for old, new in [(b'"row 1"', b"row 1"), (b'"length"', b'length"'), (b'"id"', b"id")]:
        output.write_bytes(whole.replace(old, new, 1))
        assert_refused("not what this job wrote", source, output, url)


@pytest.mark.parametrize("kept", [2, 6])
def test_another_model_other_weights_or_other_flags_are_refused_even_once_finished(
    tiny_llama, tmp_path, kept
):
    source, output = numbered(tmp_path / "in.jsonl", 6), tmp_path / "out.jsonl"
    folder = str(shutil.copytree(tiny_llama, tmp_path / "model"))

    def local(**flags):
        return Local(EngineSettings(**{"model": folder} | flags))

    def cut():
        output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:kept]))

    whole = run_job(source, local())
    cut()
    assert run_job(source, local(max_num_seqs=2)) == whole
    cut()
    assert_refused(f"the model {folder}, not {tiny_llama}", source, output, local(model=tiny_llama))
    assert_refused("other weights or engine flags", source, output, local(quantization="int4"))
    write_tiny_checkpoint(folder, seed=1)
    assert_refused("other weights or engine flags", source, output, local())


def test_a_job_of_version_1_goes_on_by_its_own_rules(url, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    source.write_text(source.read_text().replace("}", ', "n": 2, "tools": "hammer"}'))
    whole = run_job(source, url, data=["n", "tools"])
    progress = json.loads((tmp_path / "out.jsonl.progress").read_text())
    del progress["options"]["data"]
    first = {name: progress[name] for name in ("format", "job", "model", "input_sha256", "options")}
    (tmp_path / "out.jsonl.progress").write_text(json.dumps(first | {"version": 1}))
    for _ in range(2):
        output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
        assert run_job(source, url) == whole
    assert json.loads((tmp_path / "out.jsonl.progress").read_text())["revision"] == progress["revision"]


def test_a_changed_input_is_refused_until_the_output_is_deleted(begun, url):
    source, output, _ = begun
    source.write_text(source.read_text().replace("row 2", "row 9"))
    assert_refused("input has changed", source, output, url)
    output.unlink()
    assert run_job(source, url)[2]["prompt"] == "row 9"


def test_changed_options_are_refused_by_name(begun, url):
    source, output, _ = begun
    assert_refused("max_tokens was 4", source, output, url, sampling=SHORT | {"max_tokens": 5})
    assert_refused("system was null", source, output, url, system="Be brief.")
    run_job(source, url)
    assert_all_answered(output, 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "other"}, "the model other"),
        ({"revision": "0"}, "other weights.*revision 0"),
        ({"version": 3}, "version 3"),
        ({"job": 5}, "damaged"),
    ],
)
def test_a_progress_file_that_does_not_fit_is_refused(begun, url, change, cause):
    source, output, progress = begun
    progress.write_text(json.dumps(json.loads(progress.read_text()) | change))
    assert_refused(cause, source, output, url)


def test_a_file_that_is_not_ours_is_never_written(begun, url):
    source, output, progress = begun
    for foreign in (b"my notes\n", b"my notes", source.read_bytes()):
        output.write_bytes(foreign)
        assert_refused("line 1 .* not what this job wrote", source, output, url)
    progress.unlink()
    assert_refused("exists", source, output, url)
    assert_refused("exists", source, source, url)


def test_two_runs_cannot_share_an_output(begun, url, tmp_path):
    source, output, _ = begun
    (tmp_path / "link").symlink_to(output)
    with closing(Output(tmp_path / "link")):
        assert_refused("another job", source, output, url)
