"""The step of an ensemble that turns the network's logits into labels and scores."""

import numpy as np

from upwell_engine.errors import InvalidArgument
from upwell_server.artifacts.batching import Answer
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.manifest import Classify


class ClassifyStep:
    def __init__(self, manifest: Classify) -> None:
        self._activation = manifest.activation
        self._labels = np.array([label.encode() for label in manifest.labels], object)

    def answer(self, requests: list[Arrays], wanted: set[str]) -> list[Answer]:
        return [self._classify(request) for request in requests]

    def _classify(self, request: Arrays) -> Answer:
        scores = logits = request["logits"]
        # One that is minus infinity only rules out its label.
        if not np.isfinite(logits.max(axis=1)).all():
            return InvalidArgument("the largest of a row's logits must be finite, and none may be NaN")
        if self._activation == "softmax":
            scores = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        elif self._activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -logits))
        elif self._activation == "tanh":
            scores = np.tanh(logits)
        return {"label": self._labels[logits.argmax(axis=1)][:, None], "probabilities": scores}
