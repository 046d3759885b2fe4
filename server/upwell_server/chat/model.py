"""The `chat` model.

A stateless request goes straight to the engine. Redis blocks, so a turn of a conversation has a thread:
wait, read, generate, store, respond.
"""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from upwell_engine.chat.messages import Message, text_of, to_json
from upwell_engine.errors import Cancelled, LoadError, Unavailable, as_engine_error
from upwell_engine.request import Request
from upwell_server.chat.contract import Action, ChatCall, SessionCall, Turn
from upwell_server.chat.sessions import Lines, Session, open_store
from upwell_server.chat.settings import read_chat_settings
from upwell_server.chat.store import RESPONSE_PREFIX, MemoryStore, from_record
from upwell_server.chat.window import WindowManager, extended, system_messages
from upwell_server.engine_process import protocol
from upwell_server.engine_process.admission import Room
from upwell_server.triton.models import GeneratingModel
from upwell_server.triton.responder import FINAL
from upwell_server.triton.settings_file import count_instances
from upwell_server.triton.shared_memory import require_room
from upwell_server.triton.tensors import Inputs, response, strings

MAX_THREADS = 1024
TEMPLATE_SECONDS = 120


class ChatModel(GeneratingModel):
    def initialize(self, args: dict[str, str]) -> None:
        self._repository = Path(args["model_repository"]).parent
        self._lines, self._room = Lines(), Room("requests for conversations", MAX_THREADS)
        super().initialize(args)

    def check_config(self) -> None:
        self._limits = read_chat_settings(self._repository)
        self._store = open_store(self._limits)
        instances = count_instances(self.config["instance_group"])
        if instances > 1 and isinstance(self._store, MemoryStore):
            raise LoadError(f"{self.name} needs Redis to share conversations between {instances} instances")

    def start(self) -> None:
        context = self.link.info.max_model_len
        self._windows = WindowManager(
            min(context, self._limits.session_max_tokens or context), self._limits.session_max_turns
        )
        super().start()

    def begin(self, inputs: Inputs, sender: Any) -> None:
        if "session_action" in inputs.tensors:
            action = Action(inputs)
            if action.name == "read":
                self._spawn(action.tenant, sender, functools.partial(self._read, action, sender))
            else:
                self._queue(
                    action.session_id, action.tenant, sender, functools.partial(self._replace, action)
                )
        elif (turn := Turn(inputs)).session_id is None:
            self.responder.serve(sender, ChatCall(turn, turn.chat))
        else:
            self._queue(turn.session_id, turn.params.tenant, sender, functools.partial(self._converse, turn))

    def _queue(self, id: str, tenant: str | None, sender: Any, work: Callable[[Any, Session], None]) -> None:
        """The place in line is taken here, because threads need not start in order."""
        session = Session(self._store, self._lines, id)
        try:
            self._spawn(tenant, sender, functools.partial(work, sender, session))
        except Exception:
            session.leave_line()
            raise

    def _spawn(self, tenant: str | None, sender: Any, work: Callable[[], None]) -> None:
        """`work` sees to the last response, or raises."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self.responder.refuse(sender, error)
            finally:
                self._room.leave(tenant)

        self._room.enter(tenant)
        try:
            threading.Thread(target=run, name="chat", daemon=True).start()
        except RuntimeError:
            self._room.leave(tenant)
            raise Unavailable("the system allows this server no more threads; try again") from None

    def _converse(self, turn: Turn, sender: Any, session: Session) -> None:
        def check_wanted() -> None:
            _check_not_cancelled(sender)
            turn.seconds_left()

        turn.chat.images()  # The window would take a bad one for a turn that is too long.
        late_error = None
        with session.held(check_wanted):
            window = self._windows.fit(
                extended(session.read(), turn.chat.messages),
                functools.partial(self._render, turn),
                turn.params.max_tokens,
            )
            call = SessionCall(
                turn, turn.chat.with_messages(window.messages, window.prompt), window.dropped_turns
            )
            self.responder.serve(sender, call)
            session.hold_until(call.ended)
            try:
                if not call.failed:
                    # The responder only polls, so a short reply can outrun its own cancellation.
                    _check_not_cancelled(sender)
                    session.write(call.conversation)
            except Exception as error:
                late_error = as_engine_error(error)
        call.finish(late_error)

    def _read(self, action: Action, sender: Any) -> None:
        _send_messages(action, sender, from_record(self._store.read(action.session_id)))

    def _replace(self, action: Action, sender: Any, session: Session) -> None:
        with session.held(functools.partial(_check_not_cancelled, sender)):
            kept = system_messages(session.read()) if action.name == "reset" else action.messages
            session.write(kept)
        _send_messages(action, sender, [] if action.name == "write" else kept)

    def _render(self, turn: Turn, messages: list[Message]) -> list[int] | None:
        request = Request("", turn.chat.with_messages(messages), turn.params)
        return self.link.ask(protocol.EncodeChat(request=protocol.pack(request)), TEMPLATE_SECONDS)


def _check_not_cancelled(sender: Any) -> None:
    if sender.is_cancelled():
        raise Cancelled


def _send_messages(action: Action, sender: Any, messages: list[Message]) -> None:
    # A stored response is read to be sent again. A conversation's images never leave the server.
    if not action.session_id.startswith(RESPONSE_PREFIX):
        messages = [each | {"content": text_of(each, "[image]")} for each in messages]
    require_room(outputs := {"text_output": strings([to_json(messages)])})
    sender.send(response(outputs, action.inputs.requested_outputs), FINAL)
