import json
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
from tests.support.serving import wait_for
from upwell_server.batch.errors import BatchError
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


def test_an_output_cut_at_any_byte_resumes_to_the_same_file(tmp_path):
    path = tmp_path / "out.jsonl"
    given = write_rows(tmp_path / "in.jsonl", ['{"prompt": "é"}', "broken", "{}", '{"prompt": "b"}'])

    def finish(rows):
        with closing(Output(path)) as output:
            for row in output.resume(rows, "digest", {}):
                output.write(row, {"result": {"text": "猫"}} if row.line % 3 == 1 else {"error": {}})
            return output.written, output.failed, path.read_bytes()

    with closing(Source(given, ["prompt"])) as source:
        rows = Rows(source, Recipe())
        expected = finish(rows)
        assert expected[:2] == (4, 2)
        for cut in range(len(whole := expected[2])):
            path.write_bytes(whole[:cut] + b"\0" * (cut % 3))
            assert finish(rows) == expected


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
    [({"model": "other"}, "the model other"), ({"version": 2}, "version 2"), ({"job": 5}, "damaged")],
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
