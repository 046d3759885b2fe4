"""Serves the scripted model, an embedder and a reranker, until its input closes.

It runs in Upwell's own environment, and prints what the models' own libraries answer.
"""

import json
import sys
from pathlib import Path

import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.clients.script import DOCUMENTS, QUERY, REPLIES
from tests.export.sources import write_encoder
from tests.support.reciter import write_reciter
from tests.support.serving import serve
from upwell_export import export

KEY, MODEL = "sk-clients-4e1d", "scripted"

if __name__ == "__main__":
    told, sys.stdout = sys.stdout, sys.stderr
    root = Path(sys.argv[1])
    folder = write_reciter(root / MODEL, replies=REPLIES)
    embedder, ranker = str(root / "embedder"), str(root / "ranker")
    write_encoder(embedder)
    write_encoder(ranker, transformers.AutoModelForSequenceClassification, num_labels=1)
    SentenceTransformer(embedder).save(embedder, create_model_card=False)
    for name in ("embedder", "ranker"):
        export(root / name, name=name, repository=root / "repository", method="trace")
    expected = {
        "vectors": SentenceTransformer(embedder).encode(DOCUMENTS).tolist(),
        "scores": CrossEncoder(ranker).predict([(QUERY, each) for each in DOCUMENTS]).tolist(),
    }
    flags = ["--served-model-name", MODEL, "--model-repository", root / "repository"]
    with serve(folder, *flags, gateway=True, env={"UPWELL_API_KEY": KEY}) as server:
        place = {"url": server.gateway_url, "key": KEY, "model": MODEL, "folder": folder}
        print(json.dumps(place | expected), file=told, flush=True)
        sys.stdin.read()
