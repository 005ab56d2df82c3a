"""Tells a run of token 0 ("!") from an excited reply, and from a decorative line.

NaN stays in a request's KV cache, so its run mostly lasts until the token limit. A model that is
only excited stops by itself, and a banner has a second rule of the same width.
"""

import re
from collections import Counter
from typing import NamedTuple

from nanprobe.check.symptoms import Sign, Verdict

_RUN = re.compile(r"!{4,}+")
# Token 0 of the vocabularies in which it is not "!", when special tokens are kept.
_SPECIAL_RUN = re.compile(r"(<unk>|<pad>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)(?: ?\1){3,}+")
_WRAPPING = " \t\r\n\"'`.,{}[]\u2026\u201c\u201d"  # of a pasted piece
_THINK_TAG = re.compile(r"</?think>")
_WIDER_THAN_A_BANNER = 256


class Ending(NamedTuple):
    reason: str | None = None  # "length", "stop", or None if the file does not say
    tokens: int | None = None


def sign_of_run(text: str, ending: Ending | None, *, is_start: bool) -> Sign | None:
    """Judge the runs of "!" in a piece of a reply. `ending` is None if more text follows, and
    `is_start` is False if some came before."""
    body = _THINK_TAG.sub("", text).strip(_WRAPPING)
    if ending and (sign := _special_run(body, ending, is_start)):
        return sign
    if not (runs := list(_RUN.finditer(body))):
        return None
    if ending and is_start and not body.strip("!" + _WRAPPING):
        length = body.count("!")
        is_sure = length >= 8 or ending.reason != "stop"
        return _sign("yes" if is_sure else "possible", f'The text is {length:,} "!" and no more.')
    if (longest := max(len(run[0]) for run in runs)) >= _WIDER_THAN_A_BANNER:
        return _sign("yes", f'The text holds {longest:,} "!" in a row.')
    widths = Counter(len(run[0]) for run in runs)
    runs = [run for run in runs if widths[len(run[0])] == 1 and not _is_decoration(body, run)]
    if ending and runs and runs[-1].end() == len(body):
        verdict = _last_run(runs[-1], ending, starts_line=_starts_line(body, runs[-1]))
        if verdict != "no":
            return _sign(verdict, f'The text ends in {len(runs[-1][0])} "!".')
    for run in runs:
        if len(run[0]) >= (16 if _is_whole_line(body, run) else 64):
            return _sign("possible", f'The text holds {len(run[0])} "!" in a row, and goes on.')
    return None


def _last_run(run: re.Match[str], ending: Ending, *, starts_line: bool) -> Verdict:
    length = len(run[0])
    if ending.reason == "length":
        return "yes" if length >= 8 or length == ending.tokens else "no"
    if ending.reason == "stop":
        return "yes" if length >= 64 else "possible" if length >= 32 else "no"
    return "yes" if length >= (12 if starts_line else 32) else "no"


def _special_run(body: str, ending: Ending, is_start: bool) -> Sign | None:
    for run in _SPECIAL_RUN.finditer(body):
        # After a text that ended by itself, these are a batch's padding.
        if run.end() == len(body) and (ending.reason == "length" or (is_start and not run.start())):
            return Sign("token_zero", "yes", f"The text ends in {run[0].count('<'):,} of {run[1]}.")
    return None


def _is_decoration(body: str, run: re.Match[str]) -> bool:
    """Whether the run is a string in code, or a line drawn in or above a comment."""
    before = body[max(run.start() - 3, 0) : run.start()]
    after = body[run.end() : run.end() + 12]
    return bool(re.search(r"""(?:[(=] ?["']|# ?|// ?)$""", before) or re.match(r"\n *! ", after))


def _starts_line(body: str, run: re.Match[str]) -> bool:
    return not run.start() or body[run.start() - 1] == "\n"


def _is_whole_line(body: str, run: re.Match[str]) -> bool:
    return _starts_line(body, run) and body.startswith("\n", run.end())


def _sign(verdict: Verdict, detail: str) -> Sign:
    return Sign("exclamation_run", verdict, detail)
