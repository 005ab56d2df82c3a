"""The gibberish rule on text that it was not fitted to. `tools/gibberish` measures it in full."""

import json
import random
from pathlib import Path

import pytest

from gibberish import damage
from nanprobe.check import gibberish
from tests.check.samples import chat, checked

ROOT = Path(__file__).parents[2]
# Every fourth of the held-out samples that docs/guide/check.md describes.
DAMAGED = [*map(json.loads, Path(__file__).with_name("damaged.jsonl").read_text().splitlines())]


def is_flagged(text):
    return [each.name for each in checked(json.dumps(chat(text))).symptoms] == ["gibberish"]


def test_the_replies_of_damaged_models_are_noticed():
    flagged = [each for each in DAMAGED if is_flagged(each["text"])]
    assert len(flagged) >= 20
    assert {each["model"] for each in flagged} == set(damage.MODELS)
    assert {each["damage"] for each in flagged} == set(damage.DAMAGES)
    assert any(each["text"].isascii() for each in flagged)


@pytest.mark.slow
def test_random_tokens_of_a_real_vocabulary_are_noticed():
    draw, vocabulary = random.Random(2), damage.tekken()
    texts = (b"".join(draw.choices(vocabulary, k=32)).decode(errors="replace") for _ in range(200))
    assert sum(map(is_flagged, texts)) >= 180


def test_real_prose_and_code_are_not_gibberish():
    paths = [ROOT / "LICENSE", *Path(json.__file__).parent.glob("*.py"), Path(random.__file__)]
    assert [path.name for path in paths if gibberish.signs(path.read_text())] == []
