"""Puts a record into words, for the log and for every report."""

import re
from typing import NamedTuple

from nanprobe.engines.profile import words_of
from nanprobe.incident import Cause, Outcome
from nanprobe.incident.record import Contained, Origin, Record
from nanprobe.operations import kind_named
from nanprobe.text import capitalized, counted, listed


class Wording(NamedTuple):
    sentence: str  # {what} is the site, and {where} its layer, rank and KV length
    meaning: str  # follows the cause's name, and may use the fields of the engine's `Words`
    headline: str = "NaN or Inf in"  # starts a report's title


WORDINGS: dict[str, Wording] = {
    Cause.COMPUTED: Wording(
        "{what} produced NaN or Inf from finite operands{where}",
        "The site's operands were finite and its output was not, so the fault arose inside it.",
    ),
    Cause.OVERFLOW: Wording(
        "{what} overflowed its number format{where}",
        "The true value is finite, but beyond the range of the dtype.",
        "Overflow in",
    ),
    Cause.BAD_INPUT: Wording(
        "{what} was given NaN or Inf{where}; it arose {since}",
        "The fault arose before this site, in something that was not watched.",
        "NaN or Inf reached",
    ),
    Cause.BAD_WEIGHT: Wording(
        "{what} produced NaN or Inf from a bad weight or scale{where}",
        "A weight or scale is non-finite, or zero where it divides.",
        "A bad weight in",
    ),
    Cause.CACHE: Wording(
        "{what} read NaN or Inf from the KV cache{where}",
        "The KV cache already held NaN or Inf, which an earlier {step} left there.",
        "NaN or Inf in the KV cache of",
    ),
    Cause.CACHE_TAIL: Wording(
        "{what} is suspected of reading NaN or Inf from unused KV slots{where}",
        "Suspected: the KV slots in use are finite, but unused ones beside them are not.",
    ),
    Cause.PADDING_LEAK: Wording(
        "{what} is suspected of spreading NaN or Inf from padding rows{where}",
        "Suspected: the requests' inputs are finite, but the rows that only pad the batch are not.",
    ),
    Cause.MASKED_ROW: Wording(
        "{what} produced NaN from a row in which every position is masked{where}",
        "The mask hides every position from some query, and a softmax over nothing has no value.",
        "A fully masked row in",
    ),
    Cause.EMPTY_ROW: Wording(
        "{what} left a row of logits with no candidate{where}",
        "A sampler stage left a row of logits with no token to draw.",
        "No candidate token after",
    ),
    Cause.MISMATCH: Wording(
        "{what} produced finite values that are far from the reference{where}",
        "Every value is finite, but an audit found them too far from the reference.",
        "Wrong values from",
    ),
    Cause.MANUAL: Wording(
        "{what} was captured on request{where}",
        "This snapshot was asked for. No fault set it off.",
        "A capture of",
    ),
    Cause.UNKNOWN: Wording(
        "{what} was the first watched site to show NaN or Inf{where}",
        "Too little of the call was saved to decide the cause.",
    ),
}
_BAD_STATE = Wording(
    "{what} resumed from a state that held NaN or Inf{where}",
    "The recurrent state that an earlier {step} left was already bad.",
    "NaN or Inf in the state of",
)
_BAD_ARGUMENT = Wording(
    "{what} read NaN or Inf from the cache or state that it was given{where}",
    "A KV cache or a recurrent state already held NaN or Inf when this {step} began.",
    "NaN or Inf in the cache or state of",
)
_WHEN = {"dummy": "in a dummy step", "warm_up": "during warm-up"}


def wording_of(record: Record) -> Wording:
    """Look up the words for a record's cause, which may be one that a later release added."""
    wording = WORDINGS.get(record.cause) or WORDINGS[Cause.UNKNOWN]._replace(meaning="")
    if record.cause == Cause.CACHE and kind_named(record.origin.kind).has_state:
        wording = _BAD_STATE
    elif record.cause == Cause.CACHE and not words_of(record.environment).is_server:
        wording = _BAD_ARGUMENT
    return wording._replace(meaning=wording.meaning.format_map(vars(words_of(record.environment))))


def summarize(record: Record) -> str:
    """Say in one sentence what broke, where, and at which KV length."""
    origin, clean = record.origin, record.last_clean_site
    where = "" if origin.layer is None else f" in layer {origin.layer}"
    parallel = record.environment.get("parallel")
    if origin.rank or (isinstance(parallel, dict) and parallel.get("world_size", 1) != 1):
        where += f" on rank {origin.rank}"
    if lengths := kv_lengths(record):
        where += f" at {words_of(record.environment).length} {lengths}"
    since = f"after {clean}" if clean else "before the first watched site"
    what = describe_site(origin)
    if origin.model == "draft":
        since = "inside the draft model"
        if origin.layer is None:
            what = "the draft model's logits layer"
        else:
            where = where.replace(" in layer", " in the draft model's layer", 1)
    if not what.startswith(origin.site):
        what = capitalized(what)
    kind = kind_named(origin.kind)
    sentence = kind.sentence or wording_of(record).sentence
    if not record.batch.affected and record.cause != Cause.MANUAL:
        sentence = kind.sentence_if_no_request or sentence
    when = _WHEN.get(record.batch.purpose, "while serving")
    if record.bad_weights and not kind.sentence:
        sentence = "{what} was given NaN or Inf{where}; a bad weight comes before it: {weights}"
    if record.by_request:
        sentence += ", because of the request's own parameters"
    weights = listed(record.bad_weights, 1)
    return sentence.format(what=what, where=where, since=since, when=when, weights=weights) + "."


def describe_site(origin: Origin) -> str:
    """Name a site for use in a sentence, such as "FA4 prefill attention"."""
    version = re.search(r"\bFA\d\b", origin.backend)
    kernel = version[0] if version else origin.backend
    title = kind_named(origin.kind).title
    site = f"module {origin.site}" if origin.site[:1].isdigit() else origin.site  # in a Sequential
    return title.format(site=site, backend=origin.backend, kernel=kernel)


def describe_containment(contained: Contained) -> str:
    """Say what was done, such as "2 requests retried, 3 KV blocks evicted and zeroed"."""
    counts = [(contained.requests.get(outcome, 0), outcome) for outcome in Outcome]
    done = [f"{counted(count, 'request')} {outcome}" for count, outcome in counts if count]
    return ", ".join([*done, f"{counted(contained.blocks, 'KV block')} evicted and zeroed"])


def kv_lengths(record: Record) -> str:
    """Give the KV length of the requests that were hit, as one number or a range."""
    lengths = sorted({request.kv_len for request in record.batch.affected})
    return " to ".join(map(str, lengths[:1] + lengths[1:][-1:]))
