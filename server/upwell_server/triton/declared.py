"""What Triton lets through although a model's config.pbtxt rules it out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from upwell_engine.errors import InvalidArgument


def check_declared(config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    for declared in config["input"]:
        if (tensor := tensors.get(declared["name"])) is None:
            # Triton only counts the inputs, so an optional one can stand in for a required one.
            if not declared["optional"]:
                raise InvalidArgument(f"{declared['name']} is missing")
        # Given a batch of 0 rows, Triton takes away the batch axis.
        elif config["max_batch_size"] and tensor.ndim == len(declared["dims"]):
            raise InvalidArgument("a batch must have at least one row")
