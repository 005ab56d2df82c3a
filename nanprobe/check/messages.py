"""Recognises the errors, log lines and metrics that a server prints after a NaN."""

import re
from collections.abc import Iterator

from nanprobe.check.symptoms import Sign, Verdict

_ABOVE_ZERO = r'(?=(?:_total)?(?:\{(?![^}]{0,400}"manual")[^}]{0,400}+\})? +[1-9])'
_FAULT = r"(?=.{0,400}? Incident in )(?=.{0,300}?(?:NaN|overflowed|no candidate|far from|went bad))"
# The detail quotes what is matched, so all that varies is in a lookahead.
_MESSAGES: list[tuple[str, Verdict, str]] = [
    ("nan_json_error", "yes", "Out of range float values are not JSON compliant(?!: -inf)"),
    ("nan_json_error", "possible", "Out of range float values are not JSON compliant: -inf"),
    ("token_rank_error", "yes", "token_ranks must be >= 1"),
    ("nan_logged", "yes", r"NaN(?:s detected in logits| in the logits| happened(?![\w ]))"),
    ("nan_logged", "yes", r"Corrupted(?=: [1-9]\d* reqs)"),
    ("nan_logged", "yes", "vllm:corrupted_requests" + _ABOVE_ZERO),
    ("nan_logged", "yes", "probability tensor contains either"),
    ("nan_output", "yes", r"\[ *nan,? +nan,? +nan,? +nan"),
    ("incident", "yes", "nanprobe_(?:incidents|repeats|poisoned)" + _ABOVE_ZERO),
    ("incident", "yes", "nanprobe: " + _FAULT),
]
_PATTERNS = [(name, verdict, re.compile(pattern)) for name, verdict, pattern in _MESSAGES]
# The file and function of a traceback's frame. A frame in PyTorch or Triton is its caller's work.
_FRAME = re.compile(r'File "(?![^"]*/(?:torch|triton)/)(?:[^"]*/)?([^"/]*+", line \d+, in \S+)')
_SAMPLING = re.compile(r"(?<![a-z])sampl|top_?[kp]")


class Messages:
    def __init__(self) -> None:
        self._sampling: Verdict = "no"  # what an assert would show, in the latest frame

    def signs(self, text: str, line: str) -> Iterator[Sign]:
        """Judge `text`, which is the part of `line` that is neither a prompt nor a reply."""
        for name, verdict, pattern in _PATTERNS:
            if match := pattern.search(text):
                is_own_line = match[0] == "nanprobe: "
                what = "nanprobe's line about an incident" if is_own_line else f'"{match[0]}"'
                yield Sign(name, verdict, f"The file has {what}.")
        if frames := _FRAME.findall(line):
            # CUDA reports an assert late, so one that surfaces in a sampler may be any kernel's.
            self._sampling = "possible" if _SAMPLING.search(frames[-1]) else "no"
        if "multinomial(" in line:
            self._sampling = "yes"
        if self._sampling != "no" and "device-side assert triggered" in text:
            yield Sign("sampler_assert", self._sampling, "A device-side assert ended the sampling.")
            self._sampling = "no"
