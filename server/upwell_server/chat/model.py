"""The `chat` model.

Templating and Redis both block, so each request gets a thread. A stateless one needs it only until its
prompt is ready. A turn of a conversation keeps it to the end: wait, read, generate, store, respond.
"""

import functools
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from upwell_engine.errors import InvalidArgument, LoadError, Unavailable
from upwell_server.chat.contract import Action, ChatCall, SessionCall, Turn
from upwell_server.chat.messages import Message, to_json
from upwell_server.chat.prompts import Prompter
from upwell_server.chat.sessions import Lines, Session, open_store
from upwell_server.chat.settings import read_chat_settings
from upwell_server.chat.store import MemoryStore, from_record
from upwell_server.chat.window import WindowManager, extended, system_messages
from upwell_server.engine_process import protocol
from upwell_server.engine_process.link import Event
from upwell_server.triton.models import GeneratingModel, LinkedModel
from upwell_server.triton.responder import FINAL, Inbox, Responder
from upwell_server.triton.tensors import Inputs, as_engine_error, response, strings

MAX_THREADS = 1024
TEMPLATE_SECONDS = 120


class ChatModel(LinkedModel):
    def initialize(self, args: dict[str, str]) -> None:
        self._repository = Path(args["model_repository"]).parent
        self._inbox: Inbox = queue.SimpleQueue()
        self._lines = Lines()
        # Counted apart, so that requests stuck on Redis cannot crowd out those that do not need it.
        self._stateless_room = threading.Semaphore(MAX_THREADS)
        self._session_room = threading.Semaphore(MAX_THREADS)
        super().initialize(args)

    def check_config(self) -> None:
        self._limits = read_chat_settings(self._repository)
        self._store = open_store(self._limits)
        instances = sum(group["count"] for group in self.config["instance_group"])
        if instances > 1 and isinstance(self._store, MemoryStore):
            raise LoadError(f"{self.name} needs Redis to share conversations between {instances} instances")

    def start(self) -> None:
        context = self.link.info.max_model_len
        self._windows = WindowManager(
            min(context, self._limits.session_max_tokens or context), self._limits.session_max_turns
        )
        self._prompter = Prompter(self._apply_template, context)
        self._responder = Responder(
            self.link, self._inbox, self.open_requests, GeneratingModel.RESPONSE_SECONDS
        )

    def on_events(self, events: list[Event]) -> None:
        self._inbox.put(events)

    def is_well(self) -> bool:
        return super().is_well() and self._responder.has_kept_up()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = self.open_requests.sender_of(request)
            try:
                self.open_requests.refuse_if_draining()
                self._begin(Inputs(request, self.config), sender)
            except Exception as error:
                self._responder.refuse(sender, error)

    def finalize(self) -> None:
        self._responder.close()
        super().finalize()

    def _begin(self, inputs: Inputs, sender: Any) -> None:
        if "session_action" in inputs.tensors:
            action = Action(inputs)
            if action.name == "read":
                self._spawn(self._session_room, sender, functools.partial(self._read, action, sender))
            else:
                self._queue(action.session_id, sender, functools.partial(self._clear, action, sender))
            return
        turn = Turn(inputs)
        if turn.session_id is None:
            self._spawn(self._stateless_room, sender, functools.partial(self._answer, turn, sender))
        else:
            self._queue(turn.session_id, sender, functools.partial(self._converse, turn, sender))

    def _queue(self, session_id: str, sender: Any, work: Callable[[Session], None]) -> None:
        """The place in line is taken here, because threads need not start in order."""
        session = Session(self._store, self._lines, session_id)
        try:
            self._spawn(self._session_room, sender, functools.partial(work, session))
        except Exception:
            session.leave_line()
            raise

    def _spawn(self, room: threading.Semaphore, sender: Any, work: Callable[[], None]) -> None:
        """`work` sees to the last response, or raises."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._responder.refuse(sender, error)
            finally:
                room.release()

        if not room.acquire(blocking=False):
            raise Unavailable(f"{MAX_THREADS} chat requests of this kind are open already; try again")
        try:
            threading.Thread(target=run, name="chat", daemon=True).start()
        except RuntimeError:
            room.release()
            raise Unavailable("the system allows this server no more threads; try again") from None

    def _answer(self, turn: Turn, sender: Any) -> None:
        prompt = self._prompter.encode(turn.messages, turn.tools)
        if prompt is None:
            size = len(to_json([*turn.messages, *turn.tools]).encode())
            raise InvalidArgument(
                f"messages and tools take {size} bytes, too many for "
                f"max_model_len ({self.link.info.max_model_len})"
            )
        self._responder.serve(sender, lambda: ChatCall(turn, prompt))

    def _converse(self, turn: Turn, sender: Any, session: Session) -> None:
        def check_wanted() -> None:
            _check_not_cancelled(sender)
            turn.seconds_left()

        late_error = None
        with session.held(check_wanted):
            window = self._windows.fit(
                extended(session.read(), turn.messages),
                functools.partial(self._prompter.encode, tools=turn.tools),
                turn.params.max_tokens,
            )
            call = SessionCall(turn, window.prompt, window.dropped_turns)
            self._responder.serve(sender, lambda: call)
            session.hold_until(call.ended)
            try:
                if not call.failed:
                    # The responder only polls, so a short reply can outrun its own cancellation.
                    _check_not_cancelled(sender)
                    session.write([*window.messages, call.reply])
            except Exception as error:
                late_error = as_engine_error(error)
        call.finish(late_error)

    def _read(self, action: Action, sender: Any) -> None:
        _send_messages(action, sender, from_record(self._store.read(action.session_id)))

    def _clear(self, action: Action, sender: Any, session: Session) -> None:
        with session.held(functools.partial(_check_not_cancelled, sender)):
            kept = system_messages(session.read()) if action.name == "reset" else []
            session.write(kept)
        _send_messages(action, sender, kept)

    def _apply_template(self, messages: str, tools: str) -> list[int] | None:
        return self.link.ask(protocol.EncodeChat(messages=messages, tools=tools), TEMPLATE_SECONDS)


def _check_not_cancelled(sender: Any) -> None:
    if sender.is_cancelled():
        raise protocol.Cancelled


def _send_messages(action: Action, sender: Any, messages: list[Message]) -> None:
    sender.send(
        response({"text_output": strings([to_json(messages)])}, action.inputs.requested_outputs), FINAL
    )
