"""Calls the served `text_encoder` with plain tritonclient."""

import argparse

import numpy as np
import tritonclient.http
from model import LABELS, encode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--address", default="127.0.0.1:8000")
    arguments = parser.parse_args()

    ids = np.array([encode(arguments.text)], dtype=np.int64)
    input_ids = tritonclient.http.InferInput("input_ids", ids.shape, "INT64")
    input_ids.set_data_from_numpy(ids)
    with tritonclient.http.InferenceServerClient(arguments.address) as client:
        logits = client.infer("text_encoder", [input_ids], model_version="1").as_numpy("logits")
    print(LABELS[logits[0].argmax()], logits[0])


if __name__ == "__main__":
    main()
