"""Whole rows of logits for a text that is already known, from the weights and kernels that would serve it."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from upwell_engine.checkpoints.source import Source
from upwell_engine.parallel.group import ALONE
from upwell_engine.runtime.devices import device_of, find_gpu, using
from upwell_engine.runtime.loader import ModelLoader
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.settings import EngineSettings

STEP_TOKENS = 256


class Scorer:
    def __init__(self, settings: EngineSettings, source: Source, context: int) -> None:
        """Holds one sequence of up to `context` tokens, on one rank. Other settings apply as given."""
        pages = -(-context // settings.block_size)
        settings = replace(
            settings,
            max_model_len=context,
            num_kv_blocks=pages,
            max_num_seqs=1,
            max_num_batched_tokens=STEP_TOKENS,
            tensor_parallel_size=1,
        )
        gpu = find_gpu(settings)
        with using(device_of(gpu)):
            self._model = ModelLoader(settings, [source], gpu, ALONE).models[0]

    def logits(self, ids: list[int], first: int) -> Iterator[Tensor]:
        """The rows of positions `first` onwards, a step at a time, on the host. Each overwrites the last."""
        scheduler, sequence = self._model.scheduler, Sequence(ids, len(ids) + 1, 0, None, first)
        scheduler.add(sequence)
        try:
            while step := scheduler.plan():
                rows = self._model.runner.logits(step)
                if step.logit_counts[0]:
                    yield rows.cpu()
        finally:
            scheduler.remove(sequence)
