"""A Triton model's connection to the engine, kept up across the engine's crashes."""

import threading
import time
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec

from upwell_engine.errors import EngineError, LoadError, Unavailable, from_code
from upwell_engine.settings import EngineSettings
from upwell_server.engine_process import protocol
from upwell_server.engine_process.channel import Channel
from upwell_server.engine_process.rendezvous import attach, attach_if_held
from upwell_server.engine_process.watchdog import Watchdog, restart_limit

CLOSE_SECONDS = 10
LOOK_SECONDS = 1


Event = protocol.Accepted | protocol.Deltas | protocol.Failed | Unavailable
"""The last means that the engine is gone, and every request that was sent to it."""


class Unloaded(EngineError):
    code = "NOT_FOUND"


class EngineLink:
    """The callbacks run on the link's thread, and must be quick. `on_report` gets None on a loss.

    A guest does not keep the engine: it lets go with the last model that does, and comes back with the next.
    """

    def __init__(
        self,
        settings: EngineSettings,
        on_events: Callable[[list[Event]], None],
        on_report: Callable[[protocol.Report | None], None],
        adapters_file: Path | None = None,
        is_guest: bool = False,
    ) -> None:
        self._settings, self._adapters_file, self._is_guest = settings, adapters_file, is_guest
        self._is_dismissed = False
        self._on_events = on_events
        self._on_report = on_report
        self._changed = threading.Condition()
        self._backlog: list[protocol.Message] = []
        self._questions: dict[str, Future[Any]] = {}
        self._askers: list[threading.Event] = []
        self._closed = False
        self._restart_failure: str | None = None
        self._restart_limit: float | None = None
        self.lasting_failure: str | None = None
        """Set once restarts have failed for the watchdog's whole timeout."""
        self._channel: Channel | None = self._attach()
        self._thread = threading.Thread(target=self._run, name="engine-link", daemon=True)
        self._thread.start()

    @property
    def connected(self) -> bool:
        return self._channel is not None

    def is_ready(self) -> bool:
        """Whether the engine is up and stepping, or was unloaded on purpose. Never blocks."""
        return self._is_dismissed or (self.connected and not self._watchdog.is_half_way())

    def refuse_if_unloaded(self) -> None:
        if self._is_dismissed and not self.connected:
            # It may have been loaded again since the last look.
            with self._changed:
                self._askers.append(looked := threading.Event())
                self._changed.notify()
            looked.wait(LOOK_SECONDS)
        if self._is_dismissed:
            raise Unloaded(f"{self.info.model} has been unloaded")

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def waiting_bytes(self) -> int:
        """Of the requests that wait for the engine's restart."""
        with self._changed:
            return sum(len(each.request) for each in self._backlog if isinstance(each, protocol.Question))

    def post(self, message: protocol.Message, *, urgent: bool = True) -> None:
        """Never blocks. While the engine is down the message waits for its restart."""
        with self._changed:
            if self._channel is not None:
                self._channel.post(message, urgent=urgent)
            else:
                self._backlog.append(message)
                self._changed.notify()

    def ask(self, question: protocol.Question, timeout: float) -> Any:
        """Blocks for the answer. Raises EngineError."""
        self.refuse_if_unloaded()
        id = uuid.uuid4().hex
        answer = self._questions[id] = Future()
        try:
            self.post(msgspec.structs.replace(question, id=id))
            return answer.result(timeout)
        except TimeoutError:
            if failure := self._restart_failure:
                raise EngineError(failure) from None
            state = f"did not answer within {timeout:g} s" if self.connected else "is restarting"
            raise Unavailable(f"the engine {state}") from None
        finally:
            self._questions.pop(id, None)

    def close(self) -> None:
        """If this model was the last, returns when the engine has exited."""
        with self._changed:
            self._closed = True
            self._changed.notify()
            if self._channel is None:
                return
            self._channel.post(None)
        self._thread.join(CLOSE_SECONDS)

    def _attach(self) -> Channel:
        find = attach_if_held if self._is_dismissed else attach
        channel, ready = find(self._settings, self._restart_limit, self._adapters_file)
        self._is_dismissed = False
        if not self._is_guest:
            channel.post(protocol.Hold())
        self._restart_limit = restart_limit(self._settings.watchdog_timeout, ready.load_seconds)
        self.info, self._restart_failure, self.lasting_failure = ready.info, None, None
        # A process that is stuck in a driver closes no socket, even when it is killed.
        self._watchdog = Watchdog(ready.pid, self._settings.watchdog_timeout, channel.cut)
        return channel

    def _run(self) -> None:
        while (channel := self._channel) is not None:
            try:
                while messages := channel.receive():
                    self._dispatch(messages)
            except msgspec.DecodeError:
                traceback.print_exc()
            self._watchdog.stop()
            self._lose("the engine stopped, and is restarting; try again")
            channel.close()
            self._reconnect()

    def _dispatch(self, messages: list[Any]) -> None:
        events = []
        for message in messages:
            if isinstance(message, protocol.Pulse):
                self._watchdog.feed()
            elif isinstance(message, protocol.Dismissed):
                self._is_dismissed = self._is_guest
            elif isinstance(message, protocol.Report):
                self._on_report(message)
            elif isinstance(message, protocol.Answer):
                if answer := self._questions.pop(message.id, None):
                    answer.set_result(message.value)
            elif isinstance(message, protocol.Failed) and (answer := self._questions.pop(message.id, None)):
                answer.set_exception(from_code(message.code, message.message))
            else:
                events.append(message)
        if events:
            self._on_events(events)

    def _lose(self, reason: str) -> None:
        with self._changed:
            self._channel = None
            self._backlog.clear()
            for id in list(self._questions):
                if answer := self._questions.pop(id, None):
                    answer.set_exception(Unavailable(reason))
            self._on_events([Unavailable(reason)])
        self._on_report(None)

    def _look(self) -> Channel:
        with self._changed:
            askers, self._askers = self._askers, []
        try:
            return self._attach()
        finally:
            # Those who came during a look that succeeded need no other.
            for looked in askers if self._is_dismissed else askers + self._askers:
                looked.set()

    def _reconnect(self) -> None:
        """Tries until it succeeds. `attach` spaces the attempts of all the models out."""
        lost = time.monotonic()
        while not self._closed:
            try:
                channel = self._look()
            except LoadError as error:
                if not self._is_dismissed:
                    self._restart_failure = f"the engine stopped, and could not restart: {error}"
                self._lose(self._restart_failure or f"{self.info.model} has been unloaded")
                if 0 < self._settings.watchdog_timeout < time.monotonic() - lost:
                    self.lasting_failure = self._restart_failure
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._backlog or self._askers or self._closed, LOOK_SECONDS
                    )
                continue
            with self._changed:
                for message in self._backlog:
                    channel.post(message)
                self._backlog.clear()
                if self._closed:
                    channel.post(None)
                self._channel = channel
            return
