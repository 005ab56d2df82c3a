"""Real text in which nothing is wrong, from a Debian system and from this Python environment."""

import contextlib
import gettext
import gzip
import random
import sysconfig
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

PASSAGE = 1000
# For each kind, its files under a /usr/share or under site-packages.
FILES = {
    "prose": "games/fortunes/[a-z]*.u8 debian-reference/*.[de][en].txt.gz doc/*/README* "
    "doc/*/NEWS* vim/*/doc/*.txt vim/*/tutor/*.utf-8 **/*.md *.dist-info/METADATA",
    "code": "**/*.py **/*.h **/*.cuh **/*.js **/*.jinja **/*.yaml **/*.json **/*.pm **/*.css "
    "**/*.sh **/*.html",
    "mixed": "debian-reference/*.zh-cn.txt.gz debian-reference/*.ja.txt.gz man/zh_*/*/*.gz",
}
_FILES_FOR_A_PATTERN = 1500
_MOST = {"prose": 100, "code": 8, "mixed": 1000}  # passages from one file


class Passage(NamedTuple):
    kind: str
    part: str  # fit, tune or held-out
    source: str
    text: str


def passages(shares: Sequence[Path]) -> Iterator[Passage]:
    """`shares` are /usr/share, and any folders like it."""
    yield from _translations(shares)
    seen: set[str] = set()  # packages ship copies of each other's files
    for kind, patterns in FILES.items():
        for pattern in patterns.split():
            roots = [*shares, Path(sysconfig.get_path("purelib"))]
            paths = sorted(path for root in roots for path in root.glob(pattern))
            # A vocabulary is gibberish.
            paths = [path for path in paths if "tekken" not in path.name]
            for path in random.Random(0).sample(paths, min(len(paths), _FILES_FOR_A_PATTERN)):
                with contextlib.suppress(OSError, UnicodeError):
                    data = path.read_bytes()
                    text = (gzip.decompress(data) if path.suffix == ".gz" else data).decode()
                    if text[:PASSAGE] in seen:
                        continue
                    seen.add(text[:PASSAGE])
                    yield from _cut(kind, "/".join(path.parts[-2:]), text[: _MOST[kind] * PASSAGE])


def _translations(shares: Sequence[Path]) -> Iterator[Passage]:
    """Each catalogue alone, then beside its English, and then one message in many languages."""
    draw, by_message = random.Random(0), defaultdict(list)
    for path in sorted(path for each in shares for path in each.glob("locale/*/LC_MESSAGES/*.mo")):
        with path.open("rb") as file, contextlib.suppress(ValueError, LookupError):
            messages = list(vars(gettext.GNUTranslations(file))["_catalog"].items())[1:]
            yield from _cut("translations", path.name, " ".join(text for _, text in messages))
            pairs = [(key, text) for key, text in messages if isinstance(key, str)]
            pairs = draw.sample(pairs, min(len(pairs), 30))
            between, after = draw.choice([" ", ": ", " - ", " | ", "\n"]), draw.choice(" \n\n")
            yield from _cut("mixed", path.name, after.join(map(between.join, pairs)))
            terms = [f"{key}{between.strip()}{text}" for key, text in pairs if str(key).isalpha()]
            if len(terms) >= 4:  # a glossary
                yield from _cut("mixed", path.name, after.join(terms).lower())
            for key, text in messages[:: 1 + len(messages) // 50]:
                by_message[path.name, key].append(text)
    for (name, _), texts in by_message.items():
        if len(texts) >= 8:
            yield from _cut("mixed", name, draw.choice(["\n", ", ", "\n- "]).join(texts)[:PASSAGE])


def _cut(kind: str, source: str, text: str) -> Iterator[Passage]:
    """A source is all in one part, and so is a catalogue in all its languages."""
    part = ("fit", "fit", "tune", "held-out")[zlib.crc32(source.encode()) % 4]
    for start in range(0, len(text), PASSAGE):
        yield Passage(kind, part, source, text[start : start + PASSAGE])
