"""A tokenizer that reads ASCII by the character, and writes other tokens as made-up words."""

import itertools
import json
from pathlib import Path


def write_tokenizer(folder: Path, size: int) -> None:
    # "!" is token 0, as in Kimi's vocabulary. That is why NaN logits read "!!!!!!".
    characters = [chr(code) for code in range(ord("!"), ord("~") + 1)] + [" ", "\n"]
    words = (
        "".join(parts) for parts in itertools.product(" ", "bdfgklmnprstvz", "aeiou", "lmnrst")
    )
    tokens = [*characters, *words][:size]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [],
            "unk_token": "?",
        },
        "decoder": {"type": "Fuse"},
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{% for message in messages %}{{ message['content'] }}\n{% endfor %}",
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
