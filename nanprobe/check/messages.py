"""Recognises the errors and log lines that a server prints after a NaN."""

import re
from collections.abc import Iterator

from nanprobe.check.symptoms import Sign

_JSON_ERROR = "Out of range float values are not JSON compliant"
# A literal, which is quick to look for; what must follow it; and what it shows.
_MESSAGES = [
    (_JSON_ERROR, r"(?!: -inf)", Sign("nan_json_error", "yes", f'The error "{_JSON_ERROR}".')),
    (
        _JSON_ERROR,
        r": -inf",
        Sign("nan_json_error", "possible", "A JSON error for -inf, which a mask can also give."),
    ),
    (
        "token_ranks must be >= 1",
        "",
        Sign("token_rank_error", "yes", 'The Rust frontend\'s "token_ranks must be >= 1".'),
    ),
    ("NaNs detected in logits", "", Sign("nan_logged", "yes", "vLLM raised on NaN logits.")),
    ("Corrupted: ", r"[1-9]\d* reqs", Sign("nan_logged", "yes", "vLLM counted NaN logits.")),
    (
        "vllm:corrupted_requests",
        r"(?:_total)?(?:\{[^}]{0,400}+\})? [1-9]",
        Sign("nan_logged", "yes", "vLLM's metric of corrupted requests is above 0."),
    ),
    (
        "Detected errors during sampling! NaN",
        "",
        Sign("nan_logged", "yes", "SGLang found NaN while sampling."),
    ),
    (
        "NaN happened",
        r"(?![\w ])",
        Sign("nan_logged", "yes", 'SGLang stopped a request with "NaN happened".'),
    ),
    (
        "probability tensor contains either",
        "",
        Sign("nan_logged", "yes", "PyTorch refused to sample from NaN or Inf."),
    ),
    (
        "nanprobe: ",
        r"(?=.{0,400}? Incident in ).{0,300}?(?:NaN or Inf|overflowed|no candidate|far from)",
        Sign("incident", "yes", "nanprobe logged an incident."),
    ),
]
_PATTERNS = [(text, re.compile(re.escape(text) + rest), sign) for text, rest, sign in _MESSAGES]
_RAISED_FOR = re.compile(r"NaNs detected in logits: \{([^{}]*+)")
_INCIDENT = re.compile(r"(\d{8}T\d{6}Z-step\d{1,20}-rank\d{1,6}-[0-9a-f]{1,32})")


def signs_in_message(text: str) -> Iterator[Sign]:
    for literal, pattern, sign in _PATTERNS:
        if literal in text and pattern.search(text):
            yield sign


def requests_named_in(line: str) -> list[str]:
    """Find the request ids in the error that VLLM_RAISE_ON_LOGIT_NANS makes vLLM raise."""
    match = _RAISED_FOR.search(line)
    return re.findall(r"'([^']++)': \d", match[1]) if match else []


def incident_named_in(line: str) -> str | None:
    match = _INCIDENT.search(line)
    return match[1] if match else None
