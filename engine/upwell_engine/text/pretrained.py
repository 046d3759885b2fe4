"""A checkpoint folder's tokenizer, as transformers holds it."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """The rules in tokenizer.json hold. A named `tokenizer_class` would put its own in their place."""
    if not (folder / "tokenizer.json").is_file():
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    elif (tokenizer := PreTrainedTokenizerFast.from_pretrained(folder)).eos_token is None:
        # Old checkpoints leave it to the class to name their special tokens.
        named = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code).special_tokens_map
        tokenizer.add_special_tokens({k: v for k, v in named.items() if v in tokenizer.get_added_vocab()})
    if not tokenizer.chat_template and (of_processor := folder / "chat_template.json").is_file():
        tokenizer.chat_template = json.loads(of_processor.read_bytes())["chat_template"]
    return tokenizer
