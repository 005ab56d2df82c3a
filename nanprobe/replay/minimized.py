"""Describes the smallest case: the keys of `minimize --json`, and the record in its file."""

from dataclasses import dataclass, replace

from nanprobe.incident.record import Batch, Link, Record, Request, SnapshotStatus
from nanprobe.replay.requests import Part
from nanprobe.replay.search import Case, Search


@dataclass(frozen=True)
class Size:
    """The lengths are those of the request that fails."""

    requests: int
    kv_len: int
    query_len: int
    padding_rows: int


@dataclass(frozen=True)
class Shorter:
    """The far side of a boundary."""

    length: int
    verdict: str  # passes, cannot_run, or fails if the fault is not steady


@dataclass(frozen=True)
class Minimized(Size):
    """With `output`, its fields are the keys of `nanprobe minimize --json`."""

    original: Size
    boundaries: dict[str, Shorter]
    ran_on: str
    trials: int
    random_operands_fail: bool | None
    holds_user_data: bool
    conclusion: str


def requests_of(record: Record, search: Search, case: Case, bad_rows: list[int]) -> list[Request]:
    whole = {part.rows for part in search.original.parts}
    requests, start = [], 0
    for part in case.parts:
        rows, start = range(start, start + len(part.rows)), start + len(part.rows)
        recorded = _recorded(record, part)
        # A site without keys may have one row for a request of many tokens.
        is_unchanged = part.keys is None and part.rows in whole
        query_len = recorded.query_len if is_unchanged else len(rows)
        kv_len = recorded.kv_len if part.keys is None else len(part.keys)
        affected = any(row in rows for row in bad_rows)
        requests.append(replace(recorded, query_len=query_len, kv_len=kv_len, affected=affected))
    return requests


def _recorded(record: Record, part: Part) -> Request:
    known = record.batch.requests[part.place : part.place + 1]
    rows = len(part.rows)
    return known[0] if known else Request(f"request-{part.place}", "prefill", rows, rows, False)


def size_of(case: Case, requests: list[Request]) -> Size:
    target = requests[case.target]
    return Size(len(requests), target.kv_len, target.query_len, len(case.padding))


def finding(size: Size, boundaries: dict[str, Shorter], ran_on: str) -> str:
    what = "The kernel" if ran_on == "native" else "The reference"
    count = "one request" if size.requests == 1 else f"{size.requests} requests, one of them"
    lengths = f"KV length {size.kv_len} and query length {size.query_len}"
    found = f"{what} still fails on {count} at {lengths}."
    for name, label in (("kv_len", "KV length"), ("query_len", "Query length")):
        if shorter := boundaries.get(name):
            found += f" {label} {shorter.length} {shorter.verdict.replace('_', ' ')}."
    return found


def on_sharing(is_random: bool, random_fails: bool | None) -> str:
    if is_random:
        return "The operands are random, so this case holds no user data."
    if random_fails:
        return "Random operands fail too, so --random writes a case with no user data."
    verdict = "cannot be tried" if random_fails is None else "pass"
    return f"Random operands {verdict}, so this case keeps the request's own activations."


def record_of(old: Record, requests: list[Request], size: Size, found: str, random: bool) -> Record:
    tokens = sum(each.query_len for each in requests)
    return Record(
        format_version=old.format_version,
        id=f"{old.id}-{'random' if random else 'minimized'}",
        time=old.time,
        step=old.step,
        cause=old.cause,
        origin=old.origin,
        batch=Batch(tokens, tokens + size.padding_rows, requests),
        last_clean_site=old.last_clean_site,
        evidence=[f"This is no server's call: `nanprobe minimize` cut it from one. {found}"],
        snapshot=SnapshotStatus("complete"),
        links=[Link("minimized_from", old.id)],
        environment=old.environment,
    )
