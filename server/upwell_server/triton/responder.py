"""Carries calls to the engine, and its tokens back to Triton.

One thread owns every open call, which keeps each stream in order and needs no lock. A first token, a
last token and an error go out at once. The tokens between them merge and go out in paced rounds,
because a response costs Triton and the client far more than a token costs the engine.
"""

import queue
import threading
import time
import traceback
from typing import Any

import triton_python_backend_utils as pb_utils

from upwell_engine.errors import (
    Cancelled,
    DeadlineExceeded,
    EngineError,
    Unavailable,
    as_engine_error,
    from_code,
)
from upwell_engine.runtime.host import cpu_quota
from upwell_server.control import CUT_SHORT
from upwell_server.engine_process import protocol
from upwell_server.engine_process.link import EngineLink, Event
from upwell_server.triton.calls import Call, Submission
from upwell_server.triton.metrics import OUTCOMES, SUCCESS
from upwell_server.triton.open_requests import OpenRequests
from upwell_server.triton.shared_memory import require_room
from upwell_server.triton.tensors import error_response, response

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
LONGEST_PAUSE = 0.25
MAX_CALLS_WHILE_DOWN, MAX_BYTES_WHILE_DOWN = 256, 2**28

Opening = tuple[Call, Any]
Inbox = queue.SimpleQueue[list[Event] | Opening | None]


def sending_share(device: str) -> float:
    """How much of one core paced responses may take. An engine on the CPU needs the cores itself."""
    return min(0.5, 0.03 * cpu_quota()) if device == "cpu" else 0.5


class Responder:
    def __init__(
        self, link: EngineLink, inbox: Inbox, open_requests: OpenRequests, response_seconds: float
    ) -> None:
        """`inbox` is where the link puts its events. `response_seconds` is the CPU time of a response."""
        self._link = link
        self._inbox = inbox
        self._open_requests = open_requests
        self._pause_per_response = response_seconds / sending_share(link.info.device)
        self._senders: dict[Call, Any] = {}
        self._submissions: dict[str, tuple[Call, Submission]] = {}
        self._due: dict[Call, None] = {}
        self._next_round = self._next_poll = 0.0
        self._closed = False
        self._has_read = True
        self._thread = threading.Thread(target=self._run, name="responder", daemon=True)
        self._thread.start()

    def serve(self, sender: Any, call: Call) -> None:
        """Answers `call` through `sender`. Any thread."""
        self._inbox.put((call, sender))

    def refuse(self, sender: Any, raised: Exception) -> None:
        """Ends a request with an error. Any thread."""
        error = as_engine_error(raised)
        self._send_last(sender, error_response(error), protocol.Finished(OUTCOMES[error.code]))

    def has_kept_up(self) -> bool:
        """Whether its thread has read the inbox since this was last asked. An idle one is woken to do so."""
        has_read, self._has_read = self._has_read, False
        self._inbox.put([])
        return has_read

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            wake = min(self._next_round, self._next_poll) if self._due else self._next_poll
            self._read_inbox(max(0.0, wake - time.monotonic()) if self._senders else None)
            if self._due and time.monotonic() >= self._next_round:
                self._send_round()
            if self._senders and time.monotonic() >= self._next_poll:
                self._poll_cancels()
        self._fail_all(Unavailable("the model is unloading"))

    def _send_round(self) -> None:
        began, sent = time.monotonic(), 0
        for call in list(self._due):
            if call in self._due:
                sent += self._flush(call)
                self._read_inbox(0)
        self._next_round = began + min(LONGEST_PAUSE, sent * self._pause_per_response)

    def _poll_cancels(self) -> None:
        if self._open_requests.are_out_of_time():
            self._fail_all(Unavailable(CUT_SHORT))
        # Each question is a round trip to Triton, so a crowd is asked less often.
        self._next_poll = time.monotonic() + min(0.6, 0.2 + 0.002 * len(self._senders))
        for call in list(self._senders):
            if call in self._senders and (error := self._reason_to_stop(call)):
                self._fail(call, error)
            self._read_inbox(0)

    def _reason_to_stop(self, call: Call) -> EngineError | None:
        if self._senders[call].is_cancelled():
            return Cancelled()
        # The engine keeps timeouts more exactly, but not while it restarts or has yet to admit the request.
        for each in call.submissions:
            if not each.result.done and each.deadline <= time.monotonic():
                return DeadlineExceeded(f"the request ran past its timeout of {each.params.timeout:g} s")
        return None

    def _read_inbox(self, timeout: float | None) -> None:
        """Waits for one item, and takes whatever else has come by then."""
        try:
            items = [self._inbox.get(timeout=timeout)]
        except queue.Empty:
            return
        self._has_read = True
        items += [self._inbox.get() for _ in range(self._inbox.qsize())]
        touched: dict[Call, None] = {}
        for item in items:
            if item is None:
                self._closed = True
            elif isinstance(item, tuple):
                self._open(*item)
            else:
                for event in item:
                    self._absorb(event, touched)
        for call in touched:
            self._schedule(call)

    def _open(self, call: Call, sender: Any) -> None:
        self._senders[call] = sender
        if not self._link.connected and (
            len(self._senders) > MAX_CALLS_WHILE_DOWN or self._link.waiting_bytes() > MAX_BYTES_WHILE_DOWN
        ):
            self._fail(call, Unavailable("the engine is restarting; try again"))
            return
        for each in call.submissions:
            self._submissions[each.id] = call, each
            self._link.post(protocol.Submit(each.id, each.pack()))

    def _absorb(self, event: Event, touched: dict[Call, None]) -> None:
        if isinstance(event, protocol.Deltas):
            for delta in event.deltas:
                if found := self._submissions.get(delta.request_id):
                    found[1].add(delta)
                    touched[found[0]] = None
        elif isinstance(event, Unavailable):
            # Those whose last tokens came just before it are whole.
            for call in touched:
                self._schedule(call)
            self._fail_all(event)
        elif found := self._submissions.get(event.id):
            call, submission = found
            if isinstance(event, protocol.Failed):
                self._fail(call, from_code(event.code, event.message))
            else:
                submission.accepted, submission.result.num_prompt_tokens = True, event.prompt_tokens
                submission.prompt_text = event.prompt_text or submission.prompt_text
                touched[call] = None

    def _schedule(self, call: Call) -> None:
        if call not in self._senders or not any(each.lengths for each in call.submissions):
            return
        call.first_token_at = call.first_token_at or time.monotonic()
        if not all(each.accepted for each in call.submissions):
            return  # The first tokens overtook the engine's acceptance, which is on its way.
        if call.done or (call.stream and not call.responded):
            self._flush(call)
        elif call.stream:
            self._due[call] = None

    def _flush(self, call: Call) -> int:
        self._due.pop(call, None)
        try:
            rendered = call.render()
            if call.done:
                require_room(rendered[-1])
            responses = [response(outputs, call.requested_outputs) for outputs in rendered]
            last = responses.pop() if call.done else None
            for each in responses:
                self._senders[call].send(each)
                call.responded = True
        except Exception as error:
            self._fail(call, as_engine_error(error))
            return 0
        if last is not None:
            self._end(call, last, None)
        return len(responses)

    def _fail_all(self, error: EngineError) -> None:
        for call in list(self._senders):
            self._fail(call, error)

    def _fail(self, call: Call, error: EngineError) -> None:
        for submission in call.submissions:
            if not submission.result.done and submission.id in self._submissions:
                self._link.post(protocol.Cancel(submission.id))
        outputs = call.render_error(error)
        self._end(
            call, response(outputs, call.requested_outputs) if outputs else error_response(error), error
        )

    def _end(self, call: Call, last: Any, error: EngineError | None) -> None:
        self._due.pop(call, None)
        for submission in call.submissions:
            self._submissions.pop(submission.id, None)
        sender = self._senders.pop(call)

        def finish(late: EngineError | None) -> None:
            if late:
                self.refuse(sender, late)
            elif error:
                self._send_last(sender, last, protocol.Finished(OUTCOMES[error.code]))
            else:
                self._send_last(sender, last, protocol.Finished(SUCCESS, call.timing()))

        call.end(error, finish)

    def _send_last(self, sender: Any, last: Any, finished: protocol.Finished) -> None:
        # Posted first, because Triton may unload the model as soon as its last request has ended.
        self._link.post(finished, urgent=False)
        try:
            sender.send(last, FINAL)
        except pb_utils.TritonModelException:
            # The sender is closed either way, and the other calls must go on.
            traceback.print_exc()
