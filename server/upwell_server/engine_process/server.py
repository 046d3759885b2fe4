"""Runs a loaded engine for the Triton models that are connected to it."""

import functools
import json
import os
import socket
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from upwell_engine.chat.messages import Chat, image_urls
from upwell_engine.errors import Cancelled, Unavailable, as_engine_error
from upwell_engine.options import integer
from upwell_engine.request import Delta, Failure, Request
from upwell_engine.settings import EngineSettings
from upwell_engine.text.stream import TextStream
from upwell_server.engine_process import protocol
from upwell_server.engine_process.admission import Lane
from upwell_server.engine_process.channel import Channel
from upwell_server.engine_process.limits import within_answer_limit
from upwell_server.engine_process.watchdog import PULSES_PER_TIMEOUT

if TYPE_CHECKING:
    from upwell_engine.engine import Engine
    from upwell_server.engine_process.cores import CoreShare

REPORT_SECONDS = 0.2
QUICK_PROMPT_LENGTH = 16_384
BYTES_PER_PLACE = 2**21
"""A large request takes several of a lane's places, which bounds the memory of those that wait."""


class EngineServer:
    """The calling thread steps the engine; a thread for each model reads that model's messages."""

    def __init__(
        self,
        engine: "Engine",
        settings: EngineSettings,
        load_seconds: float,
        cores: "CoreShare | None",
        on_deserted: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._cores = cores
        self._settings = settings
        self._load_seconds = load_seconds
        self._last_turn = time.monotonic()
        self._on_deserted = on_deserted
        self._lock = threading.Lock()
        self._models: list[Channel] = []
        self._holders: set[Channel] = set()
        self._dismissed: set[Channel] = set()
        self._deserted = False
        self._owners: dict[str, Channel] = {}
        self._awaiting_first: set[str] = set()
        most = max(256, engine.capacity)
        self._long_prompts, self._new_grammars = Lane("long prompts", 4, most), Lane("grammars", 4, most)
        self._cheap_grammars, self._costly_grammars = Lane("grammars", 4, most), Lane("grammars", 1, most)
        self._images = Lane("requests with images", 2, most)
        self._known_cheap: deque[int] = deque(maxlen=128)
        self._finished: deque[protocol.Finished] = deque()

    def run(self, first: socket.socket, listener: socket.socket) -> None:
        """Returns when the last model has gone."""
        self._welcome(first)
        _in_background(self._accept, listener)
        _in_background(self._report)
        if self._settings.watchdog_timeout:
            _in_background(self._pulse)
        while not self._deserted:
            self._last_turn = time.monotonic()
            has_work = self._engine.wait(0.1)
            if self._cores:
                self._cores.update(has_work or bool(self._engine.images and self._engine.images.backlog))
            if has_work:
                self._route(self._engine.step())
            if self._dismissed:
                self._see_off()

    def _see_off(self) -> None:
        with self._lock:
            for model in self._dismissed - set(self._owners.copy().values()):
                self._dismissed.remove(model)
                model.post(None)

    def _route(self, outputs: list[Delta | Failure]) -> None:
        batches: defaultdict[Channel, list[Delta]] = defaultdict(list)
        urgent: set[Channel] = set()
        for output in outputs:
            id = output.request_id
            if isinstance(output, Failure):
                self._fail(id, output.code, output.message)
            elif (owner := self._owners.get(id)) is not None:
                batches[owner].append(output)
                if output.last or id in self._awaiting_first:
                    urgent.add(owner)
                    self._awaiting_first.discard(id)
                    if output.last:
                        self._owners.pop(id, None)
        for owner, deltas in batches.items():
            owner.post(protocol.Deltas(deltas), urgent=owner in urgent)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            self._welcome(listener.accept()[0])

    def _welcome(self, connection: socket.socket) -> None:
        with self._lock:
            if self._deserted:
                connection.close()
                return
            model = Channel(connection, protocol.ToEngine)
            model.post(
                protocol.Ready(self._engine.info, os.getpid(), self._load_seconds, bool(self._holders))
            )
            self._models.append(model)
        _in_background(self._listen, model)

    def _listen(self, model: Channel) -> None:
        try:
            while messages := model.receive():
                for message in messages:
                    self._handle(model, message)
        finally:
            self._part_with(model)

    def _part_with(self, model: Channel) -> None:
        for id, owner in self._owners.copy().items():
            if owner is model:
                self._cancel(id)
        with self._lock:
            if self._models == [model]:
                # Its socket stays open until this process ends, which is what the last model waits for.
                self._on_deserted()
                self._deserted = True
                return
            self._models.remove(model)
            if self._holders == {model}:
                for guest in self._models:
                    guest.post(protocol.Dismissed())
                self._dismissed.update(self._models)
            self._holders.discard(model)
        model.close()

    def _handle(self, model: Channel, message: protocol.ToEngine) -> None:
        if isinstance(message, protocol.Finished):
            self._finished.append(message)
        elif isinstance(message, protocol.Hold):
            with self._lock:
                self._holders.add(model)
        elif isinstance(message, protocol.Cancel):
            self._cancel(message.id)
        else:
            self._owners[message.id] = model
            self._serve(model, message)

    def _serve(self, model: Channel, message: protocol.Question, lane: Lane | None = None) -> None:
        """`lane` is the one whose thread this is."""
        try:
            if message.id not in self._owners:
                return
            request = protocol.unpack(message) if message.request else None
            if slower := self._next_lane(message, request, lane):
                work = functools.partial(self._serve, model, message, slower)
                places = 1 + len(message.request) // BYTES_PER_PLACE
                slower.run(request.params.tenant if request else None, work, places)
            elif request and isinstance(message, protocol.Submit):
                self._submit(model, request)
            else:
                model.post(protocol.Answer(message.id, self._answer(message, request)))
                self._owners.pop(message.id, None)
        except Exception as raised:
            error = as_engine_error(raised)
            self._fail(message.id, error.code, str(error))

    def _next_lane(
        self, message: protocol.Question, request: Request | None, lane: Lane | None
    ) -> Lane | None:
        """What needs none is served in order of arrival."""
        if lane not in (None, self._new_grammars):
            return None
        if request and isinstance(message, protocol.Submit) and (grammar := _grammar_hash(request)):
            if grammar not in self._known_cheap:
                if lane is None:
                    return self._new_grammars
                if self._engine.processor.has_costly_grammar(request):
                    return self._costly_grammars
                self._known_cheap.append(grammar)
            return self._lane_for_prompt(message, request) or self._cheap_grammars
        return self._lane_for_prompt(message, request)

    def _lane_for_prompt(self, message: protocol.Question, request: Request | None) -> Lane | None:
        if request and _has_images(request):
            return self._images
        return self._long_prompts if _is_long(message, request) else None

    def _submit(self, model: Channel, request: Request) -> None:
        id, prompt, params, engine = request.id, request.prompt, request.params, self._engine
        if request.tokenize_only:
            answer = engine.processor.tokenized(request)
            model.post(protocol.Accepted(id, len(answer.token_ids)))
            model.post(protocol.Deltas([answer]))
            self._owners.pop(id, None)
            return
        echoed = request.echo or params.prompt_logprobs is not None
        ids = engine.processor.prompt_ids(prompt, params, request.images) if echoed else []
        request.params = within_answer_limit(params, len(ids), request.echo, self._settings.max_answer_tokens)
        if ids:
            request.prompt = prompt.with_messages(prompt.messages, ids) if isinstance(prompt, Chat) else ids
        self._awaiting_first.add(id)
        try:
            prompt_tokens = engine.submit(request)
        finally:
            if id not in self._owners:
                # Cancelled while it was being tokenised, before the engine knew of it.
                self._cancel(id)
        text = engine.tokenizer.decode(ids) if request.echo and not isinstance(prompt, str) else None
        model.post(protocol.Accepted(id, prompt_tokens, text))

    def _answer(self, question: protocol.Question, request: Request | None) -> Any:
        if request and isinstance(request.prompt, Chat):
            return self._engine.tokenizer.render(request.prompt, self._engine.info.max_model_len)
        if isinstance(question, protocol.GetTokenizer):
            return self._engine.tokenizer.to_json()
        if isinstance(question, protocol.Decode):
            return [self._decode(ids, question.skip_special_tokens) for ids in question.sequences]
        # This is the readiness check, so traffic turns away before the watchdog fires.
        if 0 < self._settings.watchdog_timeout / 2 < (seconds := time.monotonic() - self._last_turn):
            raise Unavailable(f"the engine has been in one step for {seconds:.0f} s")
        return json.dumps(asdict(self._engine.info) | {"max_answer_tokens": self._settings.max_answer_tokens})

    def _decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        for id in (min(ids, default=0), max(ids, default=0)):
            integer(0, self._engine.info.vocab_size - 1)("a token id", id)
        if skip_special_tokens or len(ids) != 1:
            return self._engine.tokenizer.decode(ids, skip_special_tokens)
        # A lone token keeps its space.
        stream = TextStream(self._engine.tokenizer, (), True, False)
        return stream.push(ids[0], True) + stream.flush()

    def _cancel(self, id: str) -> None:
        self._fail(id, Cancelled.code, str(Cancelled()))
        self._engine.cancel(id)

    def _fail(self, id: str, code: str, message: str) -> None:
        self._awaiting_first.discard(id)
        if (owner := self._owners.pop(id, None)) is not None:
            owner.post(protocol.Failed(id, code, message.encode(errors="backslashreplace").decode()))

    def _pulse(self) -> None:
        while True:
            earlier = self._last_turn
            time.sleep(self._settings.watchdog_timeout / PULSES_PER_TIMEOUT)
            if self._last_turn != earlier:
                for model in self._models.copy():
                    model.post(protocol.Pulse())

    def _report(self) -> None:
        outcomes: Counter[str] = Counter()
        info = self._engine.info
        previous = None
        while True:
            finished = [self._finished.popleft() for _ in range(len(self._finished))]
            outcomes.update(each.outcome for each in finished)
            timings = [each.timing for each in finished if each.timing]
            publisher, stats = self._models[0], self._engine.stats()
            current = publisher, asdict(stats)
            if finished or current != previous:
                publisher.post(protocol.Report(stats, dict(outcomes), timings, info.fallbacks, info.model))
            previous = current
            time.sleep(REPORT_SECONDS)


def _grammar_hash(request: Request) -> int | None:
    chat, params = request.prompt, request.params
    functions = chat.functions if isinstance(chat, Chat) else []
    if request.tokenize_only or not (functions or params.structured_outputs):
        return None
    return hash((repr(functions), repr(params.structured_outputs), params.n))


def _has_images(request: Request) -> bool:
    if isinstance(request.prompt, Chat):
        return any(image_urls(request.prompt.messages))
    return bool(request.images)


def _is_long(message: protocol.Question, request: Request | None) -> bool:
    if isinstance(message, protocol.Decode):
        return sum(map(len, message.sequences)) > QUICK_PROMPT_LENGTH
    if request and not isinstance(request.prompt, Chat):
        return len(request.prompt) > QUICK_PROMPT_LENGTH
    return len(message.request) > QUICK_PROMPT_LENGTH or isinstance(message, protocol.GetTokenizer)


def _in_background(target: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True).start()
