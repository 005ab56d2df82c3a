"""Fits the weights of the gibberish rule, by logistic regression.

python -m gibberish.fit SAMPLES.jsonl /usr/share > nanprobe/check/gibberish.json
"""

import json
import random
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import torch
import transformers

from gibberish import damage, sound
from nanprobe.check.gibberish import LIMIT, WINDOW, score, shapes, windows

Shapes = tuple[str, ...]
KEPT = 4000
DECAY = 2e-4
MARGIN = 1.11  # of the limit, over the oddest sound passage outside the held-out part


def salads(samples: list[str], prose: list[str], draw: random.Random) -> Iterator[str]:
    """Real samples are costly, so make many more from their pieces, and from sound texts'."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(damage.MODELS["xlm-roberta"])
    tekken = [token.decode(errors="replace") for token in damage.tekken()]
    chinese = [token for token in tekken if "\u4e00" <= token[-1] <= "\u9fff"]
    other = [token.replace("\u2581", " ") for token in sorted(tokenizer.get_vocab())]
    english = transformers.AutoTokenizer.from_pretrained(damage.MODELS["gpt2"])
    spoilt, real = (
        [english.decode([token]) for ids in english(texts).input_ids for token in ids]
        for texts in ([each for each in samples if each.isascii()], prose)
    )
    bilingual = [token for token in tekken if token.isascii()] + chinese * 12
    for vocabulary in (tekken, other, bilingual) * 1500:
        yield "".join(draw.choices(vocabulary, k=draw.randint(16, 40)))
    words = [token.strip() for token in other if token.strip().isalpha() and not token.isascii()]
    for _ in range(1000):
        yield " ".join(draw.choices(words, k=draw.randint(12, 24)))
    for _ in range(12_000):
        source, strays = draw.choice([spoilt, real]), draw.choice([chinese, chinese, tekken])
        longest, foreign = draw.randint(1, 3), draw.choice([0, 0.1, 0.15, 0.2, 0.3])
        ragged, tokens = draw.choice([0, 0.05, 0.15]), list[str]()
        for _ in range(draw.randint(60, 200) // longest):
            at = draw.randrange(len(source))
            tokens += source[at : at + draw.randint(1, longest)]
            tokens += [draw.choice(strays)] * (draw.random() < foreign)
            tokens += ["\n"] * (draw.random() < ragged)
        yield "".join(tokens)


def regress(bad: list[set[Shapes]], good: list[set[Shapes]]) -> dict[Shapes, float]:
    """Fit all the common sequences, and then again only those that matter most."""
    counts = Counter(each for window in bad + good for each in window)
    kept = sorted(each for each, count in counts.items() if count >= 12)
    labels = torch.tensor([1.0] * len(bad) + [0.0] * len(good))
    for _ in range(2):
        weights = _minimise(kept, bad + good, labels)
        kept = sorted(kept, key=lambda each: -abs(weights[each]) * counts[each] ** 0.25)[:KEPT]
    return weights


def _minimise(
    kept: list[Shapes], examples: list[set[Shapes]], labels: torch.Tensor
) -> dict[Shapes, float]:
    index = {each: at for at, each in enumerate(kept)}
    rows = [sorted(index[each] for each in window & index.keys()) for window in examples]
    columns = torch.tensor([at for row in rows for at in row])
    starts = torch.tensor([0, *accumulate(map(len, rows))])
    matrix = torch.sparse_csr_tensor(
        starts, columns, torch.ones(len(columns)), (len(rows), len(kept)), check_invariants=True
    )
    transposed, weights = matrix.t().to_sparse_csr(), torch.zeros(len(kept))
    optimiser = torch.optim.Adam([weights], lr=0.03)
    for _ in range(300):
        # A text is sound until there is evidence, and gibberish must clear the limit by a margin.
        errors = (matrix @ weights - 5 - 6 * labels).sigmoid() - labels
        weights.grad = transposed @ errors / len(rows) + DECAY * weights
        optimiser.step()
    return dict(zip(kept, weights.tolist(), strict=True))


def fit(samples: list[str], passages: list[sound.Passage]) -> dict[Shapes, int]:
    draw = random.Random(0)
    texts = [each for each in passages if each.part == "fit"]
    prose = [each.text for each in texts if each.kind == "prose" and each.source.endswith(".u8")]
    prose = [" ".join(each.split()) for each in prose if each.isascii()]
    spoilt = [*samples * 5, *salads(samples, prose, draw)]
    bad = [draw.choice(list(windows(shapes(each)))) for each in spoilt]
    bad = [each for each in bad if len(each) > 20]  # a loop is no gibberish
    cut = [shapes(each.text) for each in texts]
    good = [next(windows(each[: draw.randint(8, 3 * WINDOW)])) for each in draw.sample(cut, 40_000)]
    for _ in range(2):  # the oddest sound passages teach the most
        weights = regress(bad, good)
        for each in sorted(cut, key=lambda each: -score(each, weights))[:2500]:
            odd = max(windows(each), key=lambda one: sum(weights.get(key, 0) for key in one))
            good += [odd] * 3
    weights = regress(bad, good)
    cut += [shapes(each.text) for each in passages if each.part == "tune"]
    scale = LIMIT / MARGIN / max(score(each, weights) for each in cut)
    return {each: round(weight * scale) for each, weight in weights.items()}


def main(samples: str, *shares: str) -> None:
    texts = [json.loads(line)["text"] for line in Path(samples).read_text().splitlines()]
    weights = fit(texts, list(sound.passages([*map(Path, shares)])))
    rows = sorted(([weight, *each] for each, weight in weights.items() if weight), reverse=True)
    lines = (json.dumps(row, ensure_ascii=False, separators=(",", ":")) for row in rows)
    print("[\n" + ",\n".join(lines) + "\n]")


if __name__ == "__main__":
    main(*sys.argv[1:])
