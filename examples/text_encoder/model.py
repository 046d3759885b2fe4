"""A bidirectional LSTM that says whether a short review is negative or positive."""

import re

import torch

LABELS = ["negative", "positive"]
GOOD = ["good", "great", "lovely", "superb", "charming", "clever", "moving", "fresh"]
BAD = ["bad", "dull", "awful", "weak", "clumsy", "boring", "stale", "poor"]
THINGS = ["film", "plot", "acting", "music", "ending", "script", "cast", "pace"]
DEGREES = ["very", "rather", "quite", "really"]
WORDS = ["<unknown>", "the", "is", "was", "not", "but", "and", *GOOD, *BAD, *THINGS, *DEGREES]


def encode(text: str) -> list[int]:
    return [WORDS.index(word) if word in WORDS else 0 for word in re.findall(r"\w+", text.lower())]


class TextEncoder(torch.nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(len(WORDS), width)
        self.lstm = torch.nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.classifier = torch.nn.Linear(2 * width, len(LABELS))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        _, (last, _) = self.lstm(self.embedding(input_ids))
        return self.classifier(torch.cat([last[0], last[1]], dim=1))


def build() -> dict[str, object]:
    """The factory for `upwell export model.py:build`."""
    example = [encode("the film was very good"), encode("the plot is not clever")]
    return {
        "model": TextEncoder(),
        "example_inputs": {"input_ids": torch.tensor(example)},
        "dynamic_axes": {"input_ids": {0: "batch", 1: "length"}},
        "output_names": ["logits"],
        "labels": LABELS,
    }
