"""Batches over a pool of pages, without a scheduler."""

import itertools
import random

import torch

from upwell_engine.kernels.interface import Batch


def int32(values):
    return torch.tensor(list(values), dtype=torch.int32)


class Paging:
    """Gives sequences of these lengths scattered pages. Page 0 belongs to nobody."""

    def __init__(self, lengths, page_size, seed=0):
        counts = [-(-length // page_size) for length in lengths]
        self.pages, self.page_size = 1 + sum(counts), page_size
        free = iter(random.Random(seed).sample(range(1, self.pages), sum(counts)))
        self.tables = [list(itertools.islice(free, count)) for count in counts]

    def batch(self, chunks, ids=None, logit_rows=None):
        """Each chunk is (sequence, start, end). `ids` holds every sequence's tokens."""
        tokens = [(index, position) for index, start, end in chunks for position in range(start, end)]
        size = self.page_size
        tables = [self.tables[index][: -(-end // size)] for index, _, end in chunks]
        widest = max(map(len, tables))
        return Batch(
            ids=int32(ids[index][position] if ids else 0 for index, position in tokens),
            positions=int32(position for _, position in tokens),
            slots=int32(self.tables[index][at // size] * size + at % size for index, at in tokens),
            query_offsets=int32(itertools.accumulate((end - start for _, start, end in chunks), initial=0)),
            context_lengths=int32(end for _, _, end in chunks),
            page_table=int32(table + [0] * (widest - len(table)) for table in tables),
            logit_rows=int32(range(len(tokens)) if logit_rows is None else logit_rows),
        )


def random_steps(lengths, rng):
    """Lists of chunks that finish every sequence: decodes and prefills of all sizes, in random company."""
    done = [0] * len(lengths)
    while unfinished := [index for index, length in enumerate(lengths) if done[index] < length]:
        chunks = []
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start = done[index]
            done[index] = min(lengths[index], start + rng.choice([1, 1, 2, 3, rng.randint(4, 70)]))
            chunks.append((index, start, done[index]))
        yield chunks


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))
