"""The engine's loop: take requests in, plan a step, run it, and hand out what it gave."""

import functools
import threading
import time
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from upwell_engine.errors import DeadlineExceeded, InvalidArgument, Overloaded, as_engine_error
from upwell_engine.generation.beams import BeamSearch
from upwell_engine.generation.continuation import Continuation
from upwell_engine.generation.generation import Generation
from upwell_engine.generation.job import Job, RequestProcessor
from upwell_engine.generation.prompt_images import spans_of
from upwell_engine.request import Delta, Failure, Request
from upwell_engine.runtime.adapters import Adapters
from upwell_engine.runtime.image_queue import ImageQueue
from upwell_engine.runtime.runner import Runner
from upwell_engine.runtime.status import EngineInfo, Stats
from upwell_engine.sampling.sampler import SampledTokens
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.step import Step
from upwell_engine.settings import adapter_name, adapter_path

if TYPE_CHECKING:
    from upwell_engine.speculation.speculator import Speculator

Outputs = list[Delta | Failure]


class Engine:
    """One thread calls `wait` and `step`. The rest is safe on any thread."""

    def __init__(
        self,
        info: EngineInfo,
        processor: RequestProcessor,
        scheduler: Scheduler,
        runner: Runner,
        *,
        max_queue_size: int,
        plan_ahead: bool = False,
        speculator: "Speculator | None" = None,
        adapters: Adapters | None = None,
        images: ImageQueue | None = None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        """With `plan_ahead`, each step is planned and queued while the device still runs the one before."""
        self.info, self.tokenizer, self.scheduler = info, processor.tokenizer, scheduler
        self.capacity = scheduler.max_sequences + max_queue_size
        self.close, self.adapters = on_close, adapters or Adapters()
        self.processor, self._runner, self._speculator = processor, runner, speculator
        self._plan_ahead = plan_ahead and speculator is None
        # Logprobs spell thousands of tokens a step, and this look-up runs no Python.
        self._spell = functools.cache(self.tokenizer.token_bytes)
        self._in_flight: tuple[Step, SampledTokens] | None = None
        self._generations: dict[str, Generation] = {}
        self._deadlines: list[tuple[float, str]] = []
        self._prompt_tokens = self._generated_tokens = 0
        # Shared with other threads. The inbox holds jobs to start, and ids to cancel.
        self._inbox: deque[Job | str] = deque()
        self._open: set[str] = set()
        self._open_by_tenant: Counter[str | None] = Counter()
        self._lock = threading.Lock()
        self._woken = threading.Event()
        self.images, self._encoding = images, set[str]()
        if images:
            images.wake = self._woken.set

    def submit(self, request: Request) -> int:
        """Checks and tokenises on the caller's thread. Returns the prompt's length in tokens."""
        self._refuse_if_full(request.params.tenant)
        job = self.processor.prepare(request)
        self._refuse_if_too_wide(job)
        with self._lock:
            self._refuse_if_full(job.params.tenant)
            if job.id in self._open:
                raise InvalidArgument(f"a request with the id {job.id!r} is already running")
            job = replace(job, adapter=self.adapters.take(job.params.lora_name))
            if job.images:
                job = self._queue_images(job)
            self._open.add(job.id)
            self._open_by_tenant[job.params.tenant] += 1
            self._inbox.append(job)
        self._woken.set()
        return len(job.prompt)

    def cancel(self, request_id: str) -> None:
        with self._lock:
            if request_id in self._open:
                self._inbox.append(request_id)
        self._woken.set()

    def load_adapter(self, name: str, path: str) -> str:
        """Adds or replaces a LoRA adapter while steps go on, and returns the digest of its weights."""
        if adapter_name("an adapter's name", name) == self.info.model:
            raise InvalidArgument(f"an adapter cannot have the model's own name, {name}")
        digest = self.adapters.load(name, adapter_path("an adapter's path", path))
        self._list_adapters()
        return digest

    def unload_adapter(self, name: str) -> None:
        """Requests that have it keep it until they end."""
        self.adapters.unload(adapter_name("an adapter's name", name))
        self._list_adapters()

    def _list_adapters(self) -> None:
        with self._lock:
            self.info.adapters = self.adapters.digests()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether `step` has anything to do, after waiting up to `timeout` for that."""
        self._woken.clear()
        is_due = self._deadlines and self._deadlines[0][0] <= time.monotonic()
        has_work = len(self._generations) > len(self._encoding) or self._inbox or self._in_flight or is_due
        return bool(has_work or (self.images and self.images.ready)) or self._woken.wait(timeout)

    def step(self) -> Outputs:
        outputs: Outputs = []
        self._read_inbox()
        if self._encoding:
            self._take_images(outputs)
        self._expire(outputs)
        if self._speculator:
            self._speculator.draft(self.scheduler)
        earlier, self._in_flight = self._in_flight, None
        step = self.scheduler.plan()
        logits = step and self._runner.forward(step)
        # While the device runs the model, the host learns the tokens that penalties and grammars follow.
        if earlier:
            self._commit(*earlier, outputs)
        if step and logits and (sampled := self._runner.sample(step, logits)):
            if self._plan_ahead:
                self._in_flight = (step, sampled)
            else:
                self._commit(step, sampled, outputs)
        if step and self._speculator:
            self._speculator.observe(step)
        return outputs

    def stats(self) -> Stats:
        scheduler, speculator, pool = self.scheduler, self._speculator, self.scheduler.fullest_pool
        active = len({sequence.owner.generation for sequence in scheduler.running.copy()})
        return Stats(
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            prefix_cache_hit_tokens=scheduler.cache_hit_tokens,
            preemptions=scheduler.preemptions,
            active_requests=active,
            waiting_requests=max(0, len(self._open) - active),
            kv_blocks_used=pool.total - pool.free,
            kv_blocks_total=pool.total,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_draft_tokens=speculator.accepted if speculator else 0,
        )

    def _refuse_if_full(self, tenant: str | None) -> None:
        """A tenant with less than its share of the batch may pass the limit, by one batch for them all."""
        places, held = self.scheduler.max_sequences, self._open_by_tenant[tenant]
        share = max(1, places // (len(self._open_by_tenant) or 1))
        if len(self._open) >= self.capacity + (places if held < share else 0):
            raise Overloaded(
                f"the queue is full at {self.capacity} requests (max_num_seqs + max_queue_size); try again"
            )

    def _refuse_if_too_wide(self, job: Job) -> None:
        if job.images and (windows := self.scheduler.windows) and self.tokenizer.images.two_way:
            longest = max(len(run) for image in job.images for run in image.runs)
            if (pages := windows.most_held(len(job.prompt) + job.max_tokens, longest)) > windows.pool.total:
                raise InvalidArgument(
                    f"an image's {longest} tokens and the sliding window need {pages} KV pages at once, "
                    f"but there are {windows.pool.total}; see --num-kv-blocks and --max-num-batched-tokens"
                )

    def _queue_images(self, job: Job) -> Job:
        assert self.images
        try:
            self.images.add(job.id, job.params.tenant, job.files, [image.rows for image in job.images])
        except Overloaded:
            self.adapters.release(job.adapter)
            raise
        return replace(job, files=())

    def _take_images(self, outputs: Outputs) -> None:
        assert self.images
        for id in [id for id in list(self.images.ready) if id in self._encoding]:
            generation, encoded = self._generations[id], self.images.ready.pop(id)
            if isinstance(encoded, Exception):
                self._fail(generation.job, encoded, outputs)
                continue
            self._encoding.remove(id)
            spans = spans_of(generation.job.images, encoded, self.tokenizer.images.two_way)
            generation.job = replace(generation.job, spans=spans)
            _start(generation)

    def _read_inbox(self) -> None:
        for _ in range(len(self._inbox)):
            item = self._inbox.popleft()
            if isinstance(item, str):
                self._end(item)
                continue
            generation = self._generations[item.id] = Generation(item, self.scheduler)
            if item.images:
                self._encoding.add(item.id)
            else:
                _start(generation)
            self._prompt_tokens += len(item.prompt)
            if deadline := _deadline(item):
                insort(self._deadlines, deadline)

    def _expire(self, outputs: Outputs) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            job = self._generations[self._deadlines[0][1]].job
            self._fail(
                job,
                DeadlineExceeded(f"the request ran past its timeout of {job.params.timeout:g} s"),
                outputs,
            )

    def _commit(self, step: Step, sampled: SampledTokens, outputs: Outputs) -> None:
        tokens, details = sampled.wait(), sampled.details(self._spell)
        generated = 0
        for sequence, gained in self.scheduler.commit(step, tokens):
            if not sequence.live:  # A sibling has just failed.
                continue
            try:
                deltas = sequence.owner.advance(sequence, gained, details.get(sequence))
            except Exception as error:  # Whatever went wrong with one request's text, the others go on.
                self._fail(sequence.owner.generation.job, error, outputs)
                continue
            for delta in deltas:
                outputs.append(delta)
                generated += len(delta.token_ids)
                if delta.last:
                    self._end(delta.request_id)
        self._generated_tokens += generated

    def _fail(self, job: Job, error: Exception, outputs: Outputs) -> None:
        error = as_engine_error(error)
        outputs.append(Failure(job.id, error.code, str(error)))
        self._end(job.id)

    def _end(self, request_id: str) -> None:
        generation = self._generations.pop(request_id, None)
        if generation is None:
            return
        generation.abort()
        if self.images and generation.job.images:
            self._encoding.discard(request_id)
            self.images.remove(request_id)
        self.adapters.release(generation.job.adapter)
        if deadline := _deadline(generation.job):
            del self._deadlines[bisect_left(self._deadlines, deadline)]
        with self._lock:
            self._open.remove(request_id)
            self._open_by_tenant[tenant := generation.job.params.tenant] -= 1
            if not self._open_by_tenant[tenant]:
                del self._open_by_tenant[tenant]


def _start(generation: Generation) -> None:
    job = generation.job
    (BeamSearch if job.params.num_beams > 1 and job.max_tokens else Continuation).start(generation)


def _deadline(job: Job) -> tuple[float, str] | None:
    return None if job.params.timeout is None else (job.arrival + job.params.timeout, job.id)
