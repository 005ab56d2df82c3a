"""One choice of one reply, gathered from its pieces in bounded memory."""

import math
import re
from collections.abc import Iterator

from nanprobe.check.gibberish import sign_of_gibberish
from nanprobe.check.runs import Ending, sign_of_run
from nanprobe.check.symptoms import Sign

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
        self._parts: list[str] = []
        self._length = 0
        self._is_start = True

    def add(self, text: str) -> None:
        self.is_blank = self.is_blank and not text.strip()
        self._parts.append(text)
        self._length += len(text) + 1
        if self._length > _HELD_CHARACTERS:
            self._parts = [self._examine(None)[-_OVERLAP:]]
            self._length, self._is_start = _OVERLAP, False

    def signs(self, ending: Ending) -> list[Sign]:
        self._examine(ending)
        return self._signs

    def _examine(self, ending: Ending | None) -> str:
        text = "".join(self._parts)
        if self.first_think_tag is None and (tag := _THINK_TAG.search(text)):
            self.first_think_tag = tag[1]
        found = sign_of_run(text, ending, is_start=self._is_start), sign_of_gibberish(text)
        self._signs = _strongest([*self._signs, *filter(None, found)])
        return text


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
        self.choices = 1  # in the reply that this is one choice of
        self.has_other_output = False  # a tool call, or reasoning that is only counted
        self.answer = _Text()
        self.reasoning = _Text()
        self._tokens = _Text()
        self._zeros = _Streak()
        self._clamped = _Streak()
        self._nulls = _Streak()
        self._nans = 0

    def add_token_id(self, *, is_zero: bool) -> None:
        self._zeros.add(is_zero)

    def add_token(self, token: str) -> None:
        if token.startswith("token_id:"):  # under return_tokens_as_token_ids
            self.add_token_id(is_zero=token == "token_id:0")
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

    @property
    def has_stray_think_tag(self) -> bool:
        """Whether it closes a think tag that it never opened. Call `signs` first."""
        return self.answer.first_think_tag == "/"

    def signs(self) -> list[Sign]:
        texts = (self.answer, self.reasoning) if self.has_text else (self._tokens,)
        signs = [sign for text in texts for sign in text.signs(self.ending)]
        return _strongest([*signs, *self._token_signs(), *self._logprob_signs()])

    def _token_signs(self) -> Iterator[Sign]:
        zeros, (reason, tokens) = self._zeros, self.ending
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


def _strongest(signs: list[Sign]) -> list[Sign]:
    """Keep the strongest sign of each name."""
    kept: dict[str, Sign] = {}
    for sign in sorted(signs, key=lambda each: each.numerical != "yes"):
        kept.setdefault(sign.name, sign)
    return list(kept.values())
