import numpy as np
import pytest
import transformers

from tests.export.ensembles import MS_MARCO
from tests.support.checkpoints import DISTILGPT2, byte_tokenizer
from upwell_server.artifacts.manifest import Tokenize
from upwell_server.artifacts.text import TokenizeStep

BOOK = "".join(f"Chapter {number}: 猫🙂 naïve readers' notes.\n" for number in range(3000))


class Recording:
    """The real tokenizer, with a count of the characters that it read."""

    def __init__(self, tokenizer):
        self.tokenizer, self.truncation, self.characters = tokenizer, tokenizer.truncation, 0

    def encode(self, text, **options):
        self.characters += len(text)
        return self.tokenizer.encode(text, **options)


@pytest.mark.parametrize("direction", ["right", "left"])
@pytest.mark.parametrize("model", [DISTILGPT2, "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_long_text_gets_the_same_tokens_without_being_read_whole(tmp_path, model, direction):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(256, direction=direction)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    step = TokenizeStep(Tokenize("tokenizer.json", pad_id=0, pad_mask=-1), tmp_path)
    step._tokenizer = recording = Recording(step._tokenizer)
    for text in (BOOK, "first" + " " * 9000 + BOOK + " " * 9000 + "last"):
        recording.characters = 0
        (answer,) = step.answer([{"text": np.array([[text.encode()]], object)}], {"input_ids"})
        assert answer["input_ids"].tolist() == [tokenizer.encode(text).ids]
        assert recording.characters < len(text) / 4


def test_two_books_make_a_pair_without_crossing_all_their_pieces(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MS_MARCO).backend_tokenizer
    tokenizer.enable_truncation(32)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    step = TokenizeStep(Tokenize("tokenizer.json", pad_id=0, pad_mask=-1), tmp_path)
    encoding = step._encode_pair(BOOK, BOOK[9:-9000])
    assert encoding.ids == tokenizer.encode(BOOK[:400], BOOK[9:300]).ids
    assert len(encoding.overflowing) < 20


def test_a_request_without_texts_fails_alone(tmp_path):
    tokenizer = byte_tokenizer().backend_tokenizer
    tokenizer.enable_truncation(256)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    step = TokenizeStep(Tokenize("tokenizer.json", pad_id=0, pad_mask=-1), tmp_path)
    empty, good = step.answer([{"text": np.full((rows, 1), b"a", object)} for rows in (0, 1)], {"input_ids"})
    assert str(empty) == "text is empty"
    assert good["input_ids"].tolist() == [tokenizer.encode("a").ids]
