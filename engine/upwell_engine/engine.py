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
from upwell_engine.request import Delta, Failure, Request
from upwell_engine.runtime.adapters import Adapters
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

    def submit(self, request: Request) -> int:
        """Checks and tokenises on the caller's thread. Returns the prompt's length in tokens."""
        self._refuse_if_full(request.params.tenant)
        job = self.processor.prepare(request)
        with self._lock:
            self._refuse_if_full(job.params.tenant)
            if job.id in self._open:
                raise InvalidArgument(f"a request with the id {job.id!r} is already running")
            job = replace(job, adapter=self.adapters.take(job.params.lora_name))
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
        return bool(self._generations or self._inbox or self._in_flight) or self._woken.wait(timeout)

    def step(self) -> Outputs:
        outputs: Outputs = []
        self._read_inbox()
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

    def _read_inbox(self) -> None:
        for _ in range(len(self._inbox)):
            item = self._inbox.popleft()
            if isinstance(item, str):
                self._end(item)
                continue
            generation = self._generations[item.id] = Generation(item, self.scheduler)
            (BeamSearch if item.params.num_beams > 1 and item.max_tokens else Continuation).start(generation)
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
        self.adapters.release(generation.job.adapter)
        if deadline := _deadline(generation.job):
            del self._deadlines[bisect_left(self._deadlines, deadline)]
        with self._lock:
            self._open.remove(request_id)
            self._open_by_tenant[tenant := generation.job.params.tenant] -= 1
            if not self._open_by_tenant[tenant]:
                del self._open_by_tenant[tenant]


def _deadline(job: Job) -> tuple[float, str] | None:
    return None if job.params.timeout is None else (job.arrival + job.params.timeout, job.id)
