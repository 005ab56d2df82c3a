"""The symptoms, and the tally of those that a file shows. No detail quotes a reply's text."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Verdict = Literal["yes", "possible", "no"]
_IDS_SHOWN = 8

MEANINGS = {
    "exclamation_run": 'NaN logits are sampled as token 0, which is "!" in many vocabularies.',
    "token_zero": "NaN logits are sampled as token 0, which is often a special token.",
    "empty_reply": "NaN logits are sampled as token 0, which is dropped if it is a special token. "
    "Hidden reasoning looks the same. Ask again with return_token_ids to tell.",
    "nan_logprobs": "A sampled token has a finite logprob unless its logits held NaN or Inf.",
    "clamped_logprobs": "The server writes -9999 for a logprob that is not finite.",
    "nan_output": "An embedding or a score is NaN, which JSON may write as null.",
    "nan_json_error": "The server could not write a value as JSON, as it was not finite.",
    "token_rank_error": "A token has rank 0 only when its logprob is NaN.",
    "nan_logged": "The server itself saw NaN.",
    "sampler_assert": "PyTorch asserts that it samples from finite probabilities.",
    "gibberish": "Tokens look drawn at random. Damaged but finite values do that, and so do a "
    "high temperature and a wrong tokenizer.",
    "incident": "Its record names the site where the fault began.",
}


class Sign(NamedTuple):
    name: str
    numerical: Verdict
    detail: str


@dataclass
class Symptom:
    """A symptom that was found. `numerical`, `detail` and `line` describe its strongest case."""

    name: str
    numerical: Verdict
    detail: str
    meaning: str
    line: int
    count: int = 0
    replies: list[str] = field(default_factory=list)  # the first few ids


class Tally:
    def __init__(self) -> None:
        self._symptoms: dict[str, Symptom] = {}

    def add(self, sign: Sign, line: int, reply_id: str | None) -> None:
        symptom = self._symptoms.setdefault(sign.name, Symptom(*sign, MEANINGS[sign.name], line))
        if (symptom.numerical, sign.numerical) == ("possible", "yes"):
            symptom.numerical, symptom.detail, symptom.line = "yes", sign.detail, line
        symptom.count += 1
        if reply_id and reply_id not in symptom.replies and len(symptom.replies) < _IDS_SHOWN:
            symptom.replies.append(reply_id)

    @property
    def symptoms(self) -> list[Symptom]:
        """List the symptoms, the certain ones first."""
        found = [self._symptoms[name] for name in MEANINGS if name in self._symptoms]
        return sorted(found, key=lambda symptom: symptom.numerical != "yes")
