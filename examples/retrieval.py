"""Answers a question from a few documents: embed, retrieve, rerank and stream, all on one server.

upwell serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
    cross-encoder/ms-marco-MiniLM-L6-v2
python examples/retrieval.py "When does the last ferry leave?"
"""

import argparse

import numpy as np

from upwell_client import Client

DOCUMENTS = [
    "The first ferry to the island leaves at 6:15 in the morning.",
    "The last ferry to the island leaves at 9:40 in the evening.",
    "Bicycles travel free on the ferry, and a car costs 18 euros.",
    "The harbour cafe serves fish soup from noon until three.",
    "The lighthouse was built in 1874, and is open to visitors on Sundays.",
    "Dogs must be kept on a lead on the north beach, where terns nest.",
    "The island has one doctor, whose surgery is behind the school.",
]


def unit(vectors: np.ndarray) -> np.ndarray:
    """Not every embedder gives vectors of unit length."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--embedder", default="all-MiniLM-L6-v2_text")
    parser.add_argument("--reranker", default="ms-marco-MiniLM-L6-v2_pair")
    arguments = parser.parse_args()
    question = arguments.question

    with Client(arguments.url) as client:
        index = unit(client.embed(arguments.embedder, DOCUMENTS, prompt_name="document").vectors)
        (query,) = unit(client.embed(arguments.embedder, [question], prompt_name="query").vectors)
        nearest = [DOCUMENTS[row] for row in np.argsort(-(index @ query))[:4]]

        ranked = client.rerank(arguments.reranker, question, nearest)
        for each in ranked:
            print(f"{each.score:6.2f}  {nearest[each.index]}")

        prompt = f"{nearest[ranked[0].index]}\n\nAnswer from the text above, in one sentence: {question}"
        print()
        for chunk in client.stream_chat(prompt, temperature=0, max_tokens=48):
            print(chunk.text, end="", flush=True)
        print()


if __name__ == "__main__":
    main()
