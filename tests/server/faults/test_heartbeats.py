"""The heartbeat's own rules, without a server."""

import errno
import os
import time

import pytest

from tests.support.serving import wait_for
from upwell_server.launcher.heartbeats import Heartbeat
from upwell_server.launcher.janitor import RUN_VARIABLE


@pytest.fixture(autouse=True)
def run_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(RUN_VARIABLE, str(tmp_path))


@pytest.mark.parametrize(("age", "stuck"), [(550, []), (650, ["llm"])])
def test_the_time_between_beats_does_not_count_as_stuck(tmp_path, age, stuck):
    heartbeat = Heartbeat("llm", 1000, lambda: True)
    (file,) = tmp_path.iterdir()
    os.utime(file, (time.time() - age,) * 2)
    assert heartbeat.stuck_models() == stuck
    heartbeat.close()


def test_beats_go_on_after_a_file_error(monkeypatch):
    attempts = []

    def fail(file):
        attempts.append(file)
        raise OSError(errno.EIO, "Input/output error")

    heartbeat = Heartbeat("llm", 1, lambda: True)
    monkeypatch.setattr(os, "utime", fail)
    try:
        assert wait_for(lambda: len(attempts) > 1)
    finally:
        heartbeat.close()
