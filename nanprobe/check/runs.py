"""Tells a run of token 0 from an excited reply, a decorative line and a batch's padding.

NaN stays in a request's KV cache, so its run mostly lasts until the token limit. A model that is
only excited stops by itself, and a banner has a second rule of the same width.
"""

import re
from typing import NamedTuple

from nanprobe.check.symptoms import Sign, Verdict

# Token 0 is "!", or else a special token: a word in brackets, whatever its spelling.
_SPECIAL = r"[<\[\]\u2329\u3008][^\s<>\[\]]{0,3}?[A-Za-z][^\s<>\[\]]{0,40}[>\[\]\u232a\u3009]"
_RUN = re.compile(rf"(!)!{{3,}}+|({_SPECIAL})(?: ?\2){{3,}}+")
_END_TOKEN = re.compile(r"(?i)(?:/s|(?<![a-z])end|eo[st]|\bsep)[^\s<>\[\]]*[>\]\u232a\u3009]\s*$")
_BANNER = re.compile(r"(?m)^ *(!{4,255}+)(?: .* |\n(?:.*\n){1,12}? *)\1$")
_ALARM = re.compile(r"[A-Z]{4}|(?i:warn|error|note|caution|danger)")
_PLACEHOLDER = re.compile(r"(?i)image|img|video|audio")  # stands for part of an echoed prompt
_WORD = re.compile(r"(?i)[<\[]/?(?!pad|unk|s>)[a-z]+[>\]]")  # such as "[Music]" or "</div>"
_WRAPPING = " \t\r\n\"'`.,{}[]\u2026\u201c\u201d"  # of a pasted piece
_THINK_TAG = re.compile(r"</?think>")


class Ending(NamedTuple):
    reason: str | None = None  # "length", "stop", or None if the file does not say
    tokens: int | None = None


def signs_of_runs(text: str, ending: Ending | None) -> list[Sign]:
    """Judge a piece of a reply. `ending` is None if more follows."""
    text = _THINK_TAG.sub("", text)
    if not _RUN.search(text):
        return []
    text = "\n".join(map(str.rstrip, text.split("\n")))
    end = len(text.rstrip(_WRAPPING))
    is_all = not _RUN.sub("", text).strip("!" + _WRAPPING)
    banners = {each[1] for each in _BANNER.finditer(text) if _frames_a_notice(each)}
    signs = []
    for run in _RUN.finditer(text):
        token, (start, stop) = run[1] or run[2], run.span()
        count = run[0].count(token)
        verdict: Verdict = "no"
        before, after = text[max(start - 48, 0) : start], text[stop : stop + 12]
        if ending and is_all:
            is_sure = count >= 8 or ending.reason == "length" or (run[1] and not ending.reason)
            verdict = "yes" if is_sure else "possible"
        elif not (run[0] in banners or _is_harmless(token, count, before, after, ending)):
            verdict = _verdict(count, before, after, ending if stop >= end else None)
        if verdict == "yes" and count < 32 and _WORD.fullmatch(token):
            verdict = "possible"
        if verdict != "no":
            name, what = ("exclamation_run", '"!"') if run[1] else ("token_zero", "special tokens")
            signs.append(Sign(name, verdict, f"The text has {count:,} {what} in a row."))
    return signs


def _verdict(count: int, before: str, after: str, ending: Ending | None) -> Verdict:
    """`ending` is None if the run has text after it."""
    starts_line = before[-1:] in "\n"
    if not ending:
        least = (16 if starts_line else 32) if after[:1] in "\n'\"" else 64
        return "yes" if count >= 256 else "possible" if count >= least else "no"
    if ending.reason == "length":
        return "yes" if count >= 8 or count == ending.tokens else "no"
    if ending.reason == "stop":
        return "yes" if count >= 64 else "possible" if count >= 32 else "no"
    return "yes" if count >= (12 if starts_line else 32) else "no"


def _is_harmless(token: str, count: int, before: str, after: str, ending: Ending | None) -> bool:
    if token == "!":  # a string in code, or a line drawn in or above a comment
        is_code = re.search(r"""(?:[(=] ?["']|# ?|// ?)$""", before) or re.match(r"\n *! ", after)
        return count < 256 and bool(is_code)
    # A batch is padded before its prompts, and after the texts that have ended.
    is_left = before[-1:] in "\n'\"" and re.match(r" ?[\w<\[]", after)
    has_ended = _END_TOKEN.search(before) or _END_TOKEN.search(token)
    is_padding = is_left or (has_ended and not (ending and ending.reason == "length"))
    return bool(is_padding or _PLACEHOLDER.search(token))


def _frames_a_notice(rules: re.Match[str]) -> bool:
    """Pasted replies have a label above each. The labels are alike, or the text ends with a reply
    and nothing between them sounds like a warning."""
    above = rules.string[max(rules.start() - 200, 0) : rules.start()], rules[0].rstrip("!")
    first, second = (each.strip("! \n").rpartition("\n")[2] for each in above)
    if not second or first[:3] == second[:3] or first[-1:] == second[-1] in ":?":
        return False
    return not (first and rules.string.rstrip().endswith(rules[1])) or bool(_ALARM.search(rules[0]))
