"""Loads a model without an engine around it."""

import torch

from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.models.part import WeightLoader
from upwell_engine.parallel.group import Group


def loaded(source, rank=0, ranks=1, kernels=None, dtype=torch.float32):
    model = source.build(ranks)
    model.load(WeightLoader(source.checkpoint, kernels or ReferenceKernels(), dtype, 512, Group(rank, ranks)))
    source.checkpoint.refuse_unread()
    return model
