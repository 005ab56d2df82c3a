"""Measures the gibberish rule on random tokens, and on the translations that a system has.

python -m tests.check.gibberish_rates /usr/share/locale [tokenizer.json | VOCABULARY.tiktoken]...
"""

import base64
import contextlib
import gettext
import importlib.util
import json
import random
import sys
from pathlib import Path

from nanprobe.check.gibberish import sign_of_gibberish

PASSAGE = 1000


def tekken():
    """Mistral's 131,072 tokens, which come with one of vLLM's dependencies."""
    folder = Path(importlib.util.find_spec("mistral_common").origin).parent
    tokens = json.loads((folder / "data" / "tekken_240911.json").read_bytes())["vocab"]
    return [base64.b64decode(token["token_bytes"]) for token in tokens[:130_072]]


def load_vocabulary(path):
    if path.suffix == ".tiktoken":
        return [base64.b64decode(line.split()[0]) for line in path.read_text().splitlines()]
    pieces = json.loads(path.read_bytes())["model"]["vocab"]
    return [piece.replace("\u2581", " ").encode() for piece, _ in pieces]


def detection_rate(vocabulary, tokens, samples):
    draw = random.Random(0)
    texts = (b"".join(draw.choices(vocabulary, k=tokens)) for _ in range(samples))
    return sum(bool(sign_of_gibberish(text.decode(errors="replace"))) for text in texts) / samples


def passages(folder):
    """Each catalogue's translations, joined by spaces and cut into passages."""
    for path in sorted(folder.glob("*/LC_MESSAGES/*.mo")):
        with path.open("rb") as file, contextlib.suppress(ValueError, LookupError):
            text = " ".join(list(gettext.GNUTranslations(file)._catalog.values())[1:])
            for start in range(0, len(text), PASSAGE):
                yield path.parts[-3], text[start : start + PASSAGE]


def main(folder, *paths):
    vocabularies = {"tekken": tekken()} | {path: load_vocabulary(Path(path)) for path in paths}
    for name, vocabulary in vocabularies.items():
        print(name, {n: detection_rate(vocabulary, n, 1000) for n in (16, 32, 64, 128)})
    results = [(name, text, sign_of_gibberish(text)) for name, text in passages(Path(folder))]
    flagged = [(name, text) for name, text, sign in results if sign]
    locales = {name for name, _, _ in results}
    print(f"{len(flagged)} of {len(results)} passages in {len(locales)} locales")
    for name, text in flagged:
        print(name, repr(text[:120]))


if __name__ == "__main__":
    main(*sys.argv[1:])
