"""Drafts by copying what followed the latest tokens the last time they appeared."""

from array import array

from upwell_engine.scheduler.sequence import Sequence

MATCH_LENGTHS = (6, 3, 2)
TOKEN_BYTES = array("i").itemsize


class NgramDrafter:
    def backlog(self, sequence: Sequence) -> int:
        return 0

    def catch_up(self, sequences: list[Sequence]) -> None:
        """There is nothing to prepare."""

    def propose(self, lengths: dict[Sequence, int]) -> None:
        for sequence, length in lengths.items():
            sequence.drafts = continuation(sequence.tokens, length)


def continuation(tokens: list[int], length: int) -> list[int]:
    data = array("i", tokens).tobytes()
    for match_length in MATCH_LENGTHS:
        ending = data[-match_length * TOKEN_BYTES :]
        found = data.rfind(ending, 0, len(data) - TOKEN_BYTES)
        while found > 0 and found % TOKEN_BYTES:
            found = data.rfind(ending, 0, found + len(ending) - 1)
        if found >= 0:
            start = found // TOKEN_BYTES + match_length
            # What follows may run into the present, and then the text is repeating itself.
            return (tokens[start : start + length] * length)[:length]
    return []
