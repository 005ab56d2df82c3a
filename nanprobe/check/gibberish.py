"""Notices text that looks like tokens drawn at random from a multilingual vocabulary.

People who mix languages change script between words, and keep to a few pairs of scripts. Random
tokens change it inside words, and between any two.
"""

import re
import unicodedata

from nanprobe.check.symptoms import Sign

_WINDOW = 320
_LATIN, _HAN, _HANGUL, _THAI, _GREEK, _OTHER = "LHKTGO"
_SCRIPTS = {
    **dict.fromkeys(("CJK", "HIRAGANA", "KATAKANA", "BOPOMOFO"), _HAN),
    **dict.fromkeys(("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"), _THAI),  # few spaces
    **{"LATIN": _LATIN, "HANGUL": _HANGUL, "GREEK": _GREEK},
    **{"CYRILLIC": "C", "ARABIC": "A", "HEBREW": "W", "ARMENIAN": "R", "GEORGIAN": "E"},
    **{"DEVANAGARI": "D", "BENGALI": "B", "TAMIL": "M", "TELUGU": "U", "KANNADA": "N"},
    **dict.fromkeys(("GUJARATI", "GURMUKHI", "MALAYALAM", "ORIYA", "SINHALA", "ETHIOPIC"), _OTHER),
}
# Names, particles and symbols join these in ordinary text.
_USUAL_PAIRS = {
    frozenset(pair)
    for pair in (
        *((_LATIN, other) for other in (_HAN, _HANGUL, _THAI, _GREEK)),
        *((_HAN, other) for other in (_HANGUL, _GREEK)),
    )
}
_JOIN = re.compile(r"([A-Z])(?=(?!\1)([A-Z]))")
_CHANGE = re.compile(r"([A-Z]) ?(?=(?!\1)([A-Z]))")
# In a vocabulary, only words in spaced scripts carry a space, and they carry it in front.
_SPACED_AFTER = re.compile(f"(?<={_LATIN}){_HAN}++ {_LATIN}")
_UNSPACED = re.compile(f"(?<={_LATIN}){_HAN}++{_LATIN}")
_CHINESE_OR_JAPANESE_GRAMMAR = re.compile(r"[的了是在和のはをにが\uff0c\u3002\u3001\uff1a]")
_PLACEHOLDER = re.compile(r"\\[nrt]|%[a-zA-Z]")


class _Classes(dict[int, str | None]):
    """A table for `str.translate`, which maps each letter to a capital for its script."""

    def __missing__(self, code: int) -> str | None:
        character = chr(code)
        if unicodedata.category(character) in ("Mn", "Mc", "Lm"):
            found = None  # part of the letter before
        elif character.isalpha():
            found = _SCRIPTS.get(unicodedata.name(character, "?").split()[0], ".")
        else:
            found = " " if character == " " else "."
        if code <= 0xFFFF:
            self[code] = found
        return found


_CLASSES = _Classes()


def sign_of_gibberish(text: str) -> Sign | None:
    if text.isascii():
        return None
    text = _PLACEHOLDER.sub(".", text)
    for start in range(0, max(len(text) - _WINDOW // 2, 1), _WINDOW // 2):
        window = text[start : start + _WINDOW]
        if not window.isascii() and (detail := _judge(window)):
            return Sign("gibberish", "possible", detail)
    return None


def _judge(window: str) -> str | None:
    classes = window.translate(_CLASSES)
    pairs = {frozenset(pair) for pair in set(_JOIN.findall(classes))}
    if len(pairs - _USUAL_PAIRS) >= 2 and len(pairs) >= 3:
        return f"{len(frozenset().union(*pairs))} scripts run into each other inside words."
    changes = _CHANGE.findall(classes)
    scripts = len({script for change in changes for script in change})
    # A list of languages has punctuation, or English between its items, or uses each script once.
    if 4 <= scripts <= len(changes) / 2 and sum(_LATIN not in each for each in changes) >= 6:
        return f"{scripts} scripts alternate from word to word."
    spaced, unspaced = len(_SPACED_AFTER.findall(classes)), len(_UNSPACED.findall(classes))
    grammar = len(_CHINESE_OR_JAPANESE_GRAMMAR.findall(window))
    if spaced >= 5 and unspaced >= 2 and grammar * 2 < spaced:
        return "Chinese and Latin fragments alternate, with no grammar between them."
    return None
