"""The life cycle that the LLM models share: each links to its LLM's engine, and may publish its metrics."""

import json
import queue
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from upwell_engine.errors import EngineError, InvalidArgument, as_engine_error
from upwell_server.control import Heartbeat, Phase, Status
from upwell_server.engine_process.link import EngineLink, Event
from upwell_server.triton.metrics import Metrics
from upwell_server.triton.open_requests import OpenRequests
from upwell_server.triton.responder import Inbox, Responder
from upwell_server.triton.settings_file import check_instances, find_llm
from upwell_server.triton.tensors import Inputs, Outputs, error_response, response


class LinkedModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.name = args["model_name"]
        self.config = json.loads(args["model_config"])
        try:
            llm = find_llm(Path(args["model_repository"], args["model_version"]))
            self.settings, self._llm_name = llm.settings, llm.name
            self.check_config()
            self.open_requests = OpenRequests()
            self._metrics = Metrics(llm.name)
            self.link = EngineLink(
                llm.settings, self.on_events, self._metrics.publish, llm.adapters_file, llm.is_guest
            )
            self.start()
            self.heartbeat = Heartbeat(self._obey)
        except (EngineError, OSError) as error:
            raise pb_utils.TritonModelException(f"upwell: {' '.join(str(error).split())}") from None

    def finalize(self) -> None:
        self.heartbeat.close()
        # In this order, because the engine hands the metrics to another model when the link closes.
        self._metrics.close()
        self.link.close()

    def is_ready(self) -> bool:
        """Triton asks this for its own health routes, from release 26.03. It must not block."""
        is_draining = self.open_requests.phase >= Phase.DRAINING
        return self.link.is_ready() and not is_draining and not self.heartbeat.stuck_models()

    def check_config(self) -> None:
        """Raises LoadError if config.pbtxt was edited in a way that the model cannot honour."""

    def start(self) -> None:
        """Called once the engine is ready."""

    def on_events(self, events: list[Event]) -> None:
        pass

    def is_well(self) -> bool:
        """Whether the threads that its answers depend on still work. Asked once a heartbeat."""
        return self.link.is_alive()

    def _obey(self, phase: Phase) -> Status:
        self.open_requests.phase = phase
        return Status(
            phase,
            model=self.name,
            llm=self._llm_name,
            has_open_requests=bool(self.open_requests),
            is_well=self.is_well(),
            timeout=self.settings.watchdog_timeout,
            failure=self.link.lasting_failure,
        )


class ImmediateModel(LinkedModel, ABC):
    """Answers each request inside `execute`."""

    @abstractmethod
    def answer(self, inputs: Inputs, request: Any) -> Outputs: ...

    def execute(self, requests: list[Any]) -> list[Any]:
        with self.open_requests.one_more():
            return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            inputs = Inputs(request, self.config)
            return response(self.answer(inputs, request), inputs.requested_outputs)
        except Exception as error:
            return error_response(as_engine_error(error))


class GeneratingModel(LinkedModel, ABC):
    """Hands each request to the engine and answers later, so that many share a batch, decoupled or not."""

    RESPONSE_SECONDS = 0.001
    """Roughly the CPU time of one response, here, in Triton and in a client."""

    def __init__(self) -> None:
        self._inbox: Inbox = queue.SimpleQueue()

    @abstractmethod
    def begin(self, inputs: Inputs, sender: Any) -> None:
        """Sees to it that `sender` gets a last response, or raises."""

    @property
    def decoupled(self) -> bool:
        return bool(self.config.get("model_transaction_policy", {}).get("decoupled"))

    def check_config(self) -> None:
        check_instances(self.name, self.config["instance_group"], self.settings)

    def start(self) -> None:
        self.responder = Responder(self.link, self._inbox, self.open_requests, self.RESPONSE_SECONDS)

    def on_events(self, events: list[Event]) -> None:
        self._inbox.put(events)

    def is_well(self) -> bool:
        return super().is_well() and self.responder.has_kept_up()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = self.open_requests.sender_of(request)
            try:
                self.open_requests.refuse_if_draining()
                self.link.refuse_if_unloaded()
                inputs = Inputs(request, self.config)
                if not self.decoupled and "stream" in inputs.tensors and inputs.tensors["stream"].any():
                    raise InvalidArgument(
                        "stream must be false on a unary model; the one without _unary streams"
                    )
                self.begin(inputs, sender)
            except Exception as error:
                self.responder.refuse(sender, error)

    def finalize(self) -> None:
        self.responder.close()
        super().finalize()
