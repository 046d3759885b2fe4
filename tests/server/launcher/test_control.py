"""Both ends of the control channel, without a server."""

import tempfile
import threading
from pathlib import Path

import pytest

from tests.support.serving import wait_for
from upwell_server.control import SOCKET_VARIABLE, Heartbeat, Phase, Status
from upwell_server.launcher import controller as controllers
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.supervisor import IDLE_POLL_SECONDS


class Model:
    def __init__(self):
        self.fields, self.running = {"model": "llm", "timeout": 4}, threading.Event()
        self.running.set()
        self.heartbeat = Heartbeat(self.obey)

    def obey(self, phase):
        self.running.wait()
        return Status(phase, **self.fields)


@pytest.fixture
def controller(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        controller = controllers.Controller(Path(folder))
        monkeypatch.setenv(SOCKET_VARIABLE, controller.environment[SOCKET_VARIABLE])
        yield controller


@pytest.fixture
def model(controller):
    model = Model()
    wait_for(controller.statuses)
    yield model
    model.running.set()
    model.heartbeat.close()


def report(controller, model, **fields):
    model.fields |= fields
    controller.tell(Phase.SERVING)
    wait_for(lambda: controller.statuses() == [Status(Phase.SERVING, **model.fields)])


def test_an_unwell_model_is_named_to_all_at_half_its_timeout_and_is_a_fault_at_the_whole(controller, model):
    report(controller, model, is_well=False)
    for _ in range(int(4 / IDLE_POLL_SECONDS)):
        assert controller.find_stuck_model() is None
    wait_for(lambda: model.heartbeat.stuck_models() == ("llm",))
    assert "the model llm has been stuck for 4 s" in controller.find_stuck_model()
    report(controller, model, is_well=True)
    assert wait_for(lambda: controller.find_stuck_model() is None)
    wait_for(lambda: model.heartbeat.stuck_models() == ())


def test_a_silent_model_with_no_timeout_is_no_fault(controller, model):
    report(controller, model, timeout=0)
    model.running.clear()
    assert not any(controller.find_stuck_model() for _ in range(1000))


def test_an_unloaded_model_is_forgotten(controller, model):
    model.heartbeat.close()
    wait_for(lambda: not controller.statuses())
    assert not any(controller.find_stuck_model() for _ in range(100))


def test_a_models_failure_stops_the_server(controller, model):
    report(controller, model, failure="no engine")
    with pytest.raises(LaunchError, match="no engine"):
        controller.find_stuck_model()


def test_a_drain_waits_until_each_model_has_heard_of_it_and_is_idle(controller, model, monkeypatch):
    monkeypatch.setattr(controllers, "QUIET_SECONDS", 0.01)
    model.running.clear()
    finished = controller.models_have_finished(Phase.DRAINING)
    with pytest.raises(AssertionError, match="did not hold"):
        wait_for(finished, 0.2)
    model.fields["has_open_requests"] = True
    model.running.set()
    wait_for(lambda: controller.statuses()[0].phase == Phase.DRAINING)
    with pytest.raises(AssertionError, match="did not hold"):
        wait_for(finished, 0.2)
    model.fields["has_open_requests"] = False
    wait_for(finished)
