"""One choice of one reply, gathered from its pieces in bounded memory."""

import math
import re
from collections.abc import Iterator

from nanprobe.check import gibberish
from nanprobe.check.runs import Ending, signs_of_runs
from nanprobe.check.symptoms import Sign
from nanprobe.incident.record import Request

_HELD_CHARACTERS = 1 << 14
_OVERLAP = 1 << 10
_CLAMP = -9999
_STREAK = 3
_THINK_TAG = re.compile(r"[<\[\u25c1](/?)(?:seed:)?(?:think|thinking|THINK)[>\]\u25b7]")


class _Text:
    def __init__(self) -> None:
        self.is_blank = True
        self.first_think_tag: str | None = None  # "" if it opens, and "/" if it closes
        self._signs: list[Sign] = []
        self._held = ""

    def add(self, text: str) -> None:
        self.is_blank = self.is_blank and not text.strip()
        self._held += text
        if len(self._held) > _HELD_CHARACTERS:
            self.signs(None)
            self._held = self._held[-_OVERLAP:]

    def signs(self, ending: Ending | None) -> list[Sign]:
        text = self._held
        if self.first_think_tag is None and (tag := _THINK_TAG.search(text)):
            self.first_think_tag = tag[1]
        self._signs = _strongest(*self._signs, *signs_of_runs(text, ending), *gibberish.signs(text))
        return self._signs


class _Streak:
    """Counts the tokens for which something holds."""

    def __init__(self) -> None:
        self.seen = self.hits = self.current = self.longest = 0

    def add(self, holds: bool) -> None:
        self.seen += 1
        self.hits += holds
        self.current = self.current + 1 if holds else 0
        self.longest = max(self.longest, self.current)

    @property
    def is_all(self) -> bool:
        return 0 < self.hits == self.seen


class Reply:
    def __init__(self, reply_id: str | None, line: int) -> None:
        self.id, self.line = reply_id, line
        self.ending = Ending()
        self.time: float | None = None
        self.prompt_tokens = 0  # if the file lists them
        self.choices = 1  # in the reply that this is one choice of
        self.has_other_output = False  # a tool call, or reasoning that is only counted
        self.answer, self.reasoning, self._tokens = _Text(), _Text(), _Text()
        self.zeros = _Streak()  # of the token ids
        self._clamped, self._nulls = _Streak(), _Streak()
        self._nans = 0
        self._shown: list[Sign] = []

    def add_signs(self, *signs: Sign) -> None:
        self._shown = _strongest(*self._shown, *signs)

    def add_token(self, token: str) -> None:
        if token.startswith("token_id:"):  # under return_tokens_as_token_ids
            self.zeros.add(token == "token_id:0")
        else:
            self._tokens.add(token)

    def add_logprob(self, logprob: float | None) -> None:
        # vLLM streams NaN as null. But the first token of an echoed prompt has no logprob either.
        self._nulls.add(logprob is None)
        if logprob is not None:
            self._nans += math.isnan(logprob)
            self._clamped.add(logprob in (_CLAMP, -math.inf))

    @property
    def has_text(self) -> bool:
        return not (self.answer.is_blank and self.reasoning.is_blank)

    def could_end_with(self, hit: Request) -> bool:
        """Whether this reply, if it is an offline one, got to the KV length of a last hit."""
        if not (self.prompt_tokens and (self.id or "").isdecimal()):
            return True
        drafts = hit.query_len - 1 if hit.phase == "decode" else 0
        return 0 <= hit.kv_len - self.prompt_tokens <= self.zeros.seen + drafts

    def signs(self) -> list[Sign]:
        texts = (self.answer, self.reasoning) if self.has_text else (self._tokens,)
        signs = [sign for text in texts for sign in text.signs(self.ending)]
        return _strongest(*signs, *self._shown, *self._token_signs(), *self._logprob_signs())

    def _token_signs(self) -> Iterator[Sign]:
        zeros, (reason, tokens) = self.zeros, self.ending
        # In some vocabularies token 0 ends a reply, so one of them alone may be right.
        if zeros.longest >= _STREAK or (zeros.is_all and not self.has_text and reason == "length"):
            yield Sign("token_zero", "yes", f"{zeros.hits:,} of {zeros.seen:,} tokens are token 0.")
        is_silent = not (self.has_text or self.has_other_output or zeros.seen)
        if is_silent and self._tokens.is_blank and reason == "length" and (tokens or 0) >= 8:
            yield Sign("empty_reply", "possible", f"{tokens:,} tokens gave no text.")

    def _logprob_signs(self) -> Iterator[Sign]:
        clamped, nulls = self._clamped, self._nulls
        if self._nans or nulls.hits > 1 or (nulls.current and nulls.seen > 1):
            share = f"{self._nans + nulls.hits:,} of {nulls.seen:,}"
            yield Sign("nan_logprobs", "yes", f"{share} sampled logprobs are NaN or null.")
        if clamped.is_all or clamped.longest >= _STREAK:
            is_sure = clamped.hits > 1 or self.ending.reason
            detail = f"{clamped.hits:,} of {clamped.seen:,} sampled logprobs are -9999."
            yield Sign("clamped_logprobs", "yes" if is_sure else "possible", detail)


def _strongest(*signs: Sign) -> list[Sign]:
    """Keep the strongest sign of each name."""
    return [*{s.name: s for s in sorted(signs, key=lambda s: s.numerical == "yes")}.values()]
