"""Names answers, and counts their ratings. An id holds its own variant, so any gateway can take it."""

import hashlib
from collections.abc import Collection

import cachetools

from upwell_server.gateway import metrics
from upwell_server.gateway.errors import Refusal

REMEMBERED_RATINGS = 2**16


def answer_id(variant: str, nonce: str, caller: str) -> str:
    """Ends with a check, which a mistyped id or another API key's fails."""
    check = hashlib.blake2b(f"{variant} {nonce} {caller}".encode(), digest_size=6).hexdigest()
    return f"{variant}.{nonce}.{check}"


class Ratings:
    def __init__(self, variants: Collection[str]) -> None:
        self._variants = variants
        self._rated: cachetools.FIFOCache[int, None] = cachetools.FIFOCache(REMEMBERED_RATINGS)

    def add(self, id: str, rating: metrics.Rating, caller: str) -> str:
        """Returns the variant. Only those in the config are counted, so no caller can add a series."""
        variant, _, nonce = id.rpartition(".")[0].rpartition(".")
        if variant not in self._variants or id != answer_id(variant, nonce, caller):
            raise Refusal(404, "there is no answer with this id; send the answer's x-request-id header", "id")
        if hash(id) in self._rated:
            raise Refusal(409, "this answer has been rated already", "id")
        self._rated[hash(id)] = None
        metrics.FEEDBACK.labels(variant, rating).inc()
        return variant
