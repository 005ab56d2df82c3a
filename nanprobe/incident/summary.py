"""A record in one plain sentence, for the log and for every report."""

import re

from nanprobe.incident.record import Origin, Record

_KINDS = {
    "attention.prefill": "prefill attention",
    "attention.decode": "decode attention",
    "attention.merge": "the merge of attention chunks",
    "attention": "attention",
    "kv_write": "the KV cache write",
    "moe": "the MoE",
    "logits": "the logits layer",
}
_CAUSES = {
    "computed": "{what} produced NaN or Inf from finite operands{where}",
    "overflow": "{what} overflowed its number format{where}",
    "bad_input": "{what} was given NaN or Inf{where}; it arose {since}",
    "bad_weight": "{what} produced NaN or Inf from a bad weight or scale{where}",
    "cache": "{what} read NaN or Inf from the KV cache{where}",
    "cache_tail": "{what} is suspected of reading NaN or Inf from unused KV slots{where}",
    "padding_leak": "{what} is suspected of spreading NaN or Inf from padding rows{where}",
    "empty_row": "{what} left a row of logits with no candidate{where}",
    "mismatch": "{what} produced finite values that are far from the reference{where}",
    "manual": "{what} was captured on request{where}",
}
_OTHERWISE = "{what} was the first watched site to show NaN or Inf{where}"


def summarize(record: Record) -> str:
    """What broke, where, and at which KV length."""
    origin, clean = record.origin, record.last_clean_site
    where = "" if origin.layer is None else f" in layer {origin.layer}"
    parallel = record.environment.get("parallel")
    if origin.rank or (isinstance(parallel, dict) and parallel.get("world_size", 1) != 1):
        where += f" on rank {origin.rank}"
    if lengths := kv_lengths(record):
        where += f" at KV length {lengths}"
    since = f"after {clean}" if clean else "before the first watched site"
    what = describe_site(origin)
    if origin.model == "draft":
        what, since = "the draft model's logits layer", "inside the draft model"
    if not what.startswith(origin.site):
        what = what[0].upper() + what[1:]
    if origin.kind == "kv_write" and not record.batch.affected:
        when = {"dummy": "in a dummy step", "warm_up": "during warm-up"}.get(record.batch.purpose)
        return f"{what} left NaN or Inf in the null block{where}, {when or 'while serving'}."
    if origin.kind == "sampler.draw":
        return f"{what} drew a token that was masked or outside the vocabulary{where}."
    return _CAUSES.get(record.cause, _OTHERWISE).format(what=what, where=where, since=since) + "."


def describe_site(origin: Origin) -> str:
    if origin.kind not in _KINDS:
        return f"{origin.site} ({origin.backend})"
    if origin.kind.startswith("attention."):
        version = re.search(r"\bFA\d\b", origin.backend)
        if origin.kind != "attention.merge":
            return f"{version[0] if version else origin.backend} {_KINDS[origin.kind]}"
    return f"{_KINDS[origin.kind]} ({origin.backend})"


def kv_lengths(record: Record) -> str:
    """Of the affected requests: one number, or a range."""
    lengths = sorted({request.kv_len for request in record.batch.affected})
    return " to ".join(map(str, lengths[:1] + lengths[1:][-1:]))
