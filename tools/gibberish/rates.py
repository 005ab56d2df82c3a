"""Measures the gibberish rule on damaged models, on random tokens and on sound text.

python -m gibberish.rates SAMPLES.jsonl /usr/share
"""

import json
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gibberish import damage, sound
from nanprobe.check import gibberish


def texts(samples: Path, shares: list[Path]) -> Iterator[tuple[str, str]]:
    for sample in map(json.loads, samples.read_text().splitlines()):
        yield f"damaged {sample['model']}, {sample['damage']}", sample["text"]
    draw, vocabulary = random.Random(1), damage.tekken()
    for length in (16, 32, 64) * 1000:
        tokens = draw.choices(vocabulary, k=length)
        yield f"random, {length} tokens", b"".join(tokens).decode(errors="replace")
    for passage in sound.passages(shares):
        yield f"sound {passage.kind}, {passage.part}", passage.text


def main(samples: str, *shares: str) -> None:
    flagged = defaultdict(list)
    for group, text in texts(Path(samples), [*map(Path, shares)]):
        flagged[group].append(bool(gibberish.signs(text)))
    for group, results in sorted(flagged.items()):
        print(f"{group}: {sum(results):,} of {len(results):,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
