"""Trains the LSTM on generated reviews, in which word order matters: "not" flips, and "but" overrules."""

import argparse
import random
from collections import defaultdict

import safetensors.torch
import torch
from model import BAD, DEGREES, GOOD, THINGS, TextEncoder, encode

Batch = tuple[torch.Tensor, torch.Tensor]


def clause(rng: random.Random, positive: bool) -> str:
    negated = rng.random() < 0.4
    words = ["the", rng.choice([*THINGS, "unheard"]), rng.choice(["is", "was"])]
    words += ["not"] * negated + rng.sample(DEGREES, rng.randint(0, 2))
    return " ".join([*words, rng.choice(GOOD if positive != negated else BAD)])


def review(rng: random.Random) -> tuple[str, int]:
    positive = rng.random() < 0.5
    text = " and ".join(clause(rng, positive) for _ in range(rng.randint(1, 2)))
    if rng.random() < 0.5:
        text = f"{clause(rng, not positive)} but {text}"
    return text, int(positive)


def batches(reviews: list[tuple[str, int]], size: int = 32) -> list[Batch]:
    """An LSTM has no mask, so each batch holds reviews of one length."""
    by_length = defaultdict(list)
    for text, label in reviews:
        ids = encode(text)
        by_length[len(ids)].append((ids, label))
    chunks = [
        rows[start : start + size] for rows in by_length.values() for start in range(0, len(rows), size)
    ]
    return [(torch.tensor([ids for ids, _ in rows]), torch.tensor([y for _, y in rows])) for rows in chunks]


def accuracy(model: TextEncoder, data: list[Batch]) -> float:
    with torch.no_grad():
        return torch.cat([model(ids).argmax(dim=1) == labels for ids, labels in data]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="text_encoder.safetensors")
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # The model is too small to gain from more.
    torch.manual_seed(0)
    rng = random.Random(0)
    reviews = list(dict(review(rng) for _ in range(6000)).items())  # No review is in both parts.
    training, held_out = batches(reviews[500:]), batches(reviews[:500])
    model = TextEncoder()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    print(f"untrained: held-out accuracy {accuracy(model, held_out):.3f}")
    for epoch in range(1, arguments.epochs + 1):
        rng.shuffle(training)
        for ids, labels in training:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(ids), labels).backward()
            optimizer.step()
        print(f"epoch {epoch}: held-out accuracy {accuracy(model, held_out):.3f}")
    safetensors.torch.save_model(model, arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
