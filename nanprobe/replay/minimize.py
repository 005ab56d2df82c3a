"""Cuts a failing call down to its smallest case, and writes that case's record and result."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from nanprobe import reference
from nanprobe.engines.profile import words_of
from nanprobe.errors import NanprobeError, UnavailableError
from nanprobe.incident import SnapshotState
from nanprobe.incident.record import Batch, Link, Record, Request, SnapshotStatus
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import operation_of
from nanprobe.operations.common.reference import fitting
from nanprobe.operations.common.rows import Part
from nanprobe.replay import run_kernel, run_reference
from nanprobe.replay.randomness import RANDOM_ID, seeded, with_random_operands
from nanprobe.replay.runners import Baseline, Outcome, ReferenceRunner, with_outputs
from nanprobe.replay.search import Case, Search, Shorten

# Only these keys are shared, so that whatever a later release adds is dropped.
_ENVIRONMENT = ["versions", "cuda", "hip", "driver", "device", "engine", "architecture", "dtype"]
_ENVIRONMENT += ["kv_cache_dtype", "quantization", "compilation", "parallel"]


@dataclass(frozen=True)
class Size:
    """The size of a case. The lengths are those of the request that fails."""

    requests: int
    kv_len: int
    query_len: int
    padding_rows: int


@dataclass(frozen=True)
class Shorter:
    """The result of trying a case that is one shorter than the smallest."""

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


def _requests_of(record: Record, search: Search, case: Case, bad_rows: list[int]) -> list[Request]:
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


def _size_of(case: Case, requests: list[Request]) -> Size:
    target = requests[case.target]
    return Size(len(requests), target.kv_len, target.query_len, len(case.padding))


def _finding(size: Size, boundaries: dict[str, Shorter], ran_on: str, *, is_server: bool) -> str:
    what = "The kernel" if ran_on == "native" else "The reference"
    if not is_server:  # where a call's rows need not be its samples or its tokens
        return f"{what} still fails on the smallest case."
    count = "one request" if size.requests == 1 else f"{size.requests} requests, one of them"
    lengths = f"KV length {size.kv_len} and query length {size.query_len}"
    found = f"{what} still fails on {count} at {lengths}."
    for name, label in (("kv_len", "KV length"), ("query_len", "Query length")):
        if shorter := boundaries.get(name):
            found += f" {label} {shorter.length} {shorter.verdict.replace('_', ' ')}."
    return found


def _on_sharing(is_random: bool, random_fails: bool | None) -> str:
    if is_random:
        return "The operands are random, so this case holds no user data."
    if random_fails:
        return "Random operands fail too, so --random writes a case with no user data."
    verdict = "cannot be tried" if random_fails is None else "pass"
    return f"Random operands {verdict}, so this case keeps the recorded activations."


def _record_of(
    old: Record, requests: list[Request], size: Size, found: str, random: bool
) -> Record:
    tokens = sum(each.query_len for each in requests)
    return Record(
        format_version=old.format_version,
        id=old.id + (RANDOM_ID if random else "-minimized"),
        time=old.time,
        step=old.step,
        cause=old.cause,
        origin=old.origin,
        batch=Batch(tokens, tokens + size.padding_rows, requests),
        last_clean_site=old.last_clean_site,
        evidence=[f"This is no server's call: `nanprobe minimize` cut it from one. {found}"],
        snapshot=SnapshotStatus(SnapshotState.COMPLETE),
        links=[Link("minimized_from", old.id)],
        environment=old.environment,
    )


def minimize(
    record: Record, snapshot: Snapshot, on_trial: Callable[[int], None], repeat: int, random: bool
) -> tuple[Minimized, Snapshot, Record]:
    """Find the smallest case that fails. With `random`, its operands are random too."""
    baseline = _baseline(record, snapshot, repeat)
    try:
        with fitting():
            search = Search(record, baseline, on_trial)
            search.shrink()
            boundaries = _boundaries(search)
            case, outcome = _confirmed(search)
            scrambled, scrambled_outcome = _try_random(search, case, baseline)
    except UnavailableError as error:
        raise NanprobeError(f"This call cannot be made smaller, because {error}.") from None
    random_fails = bool(scrambled_outcome.failures) if scrambled_outcome else None
    if random:
        if not (scrambled_outcome and random_fails):
            raise NanprobeError(
                f"Random operands {'pass' if scrambled_outcome else 'cannot be tried'}, so no case "
                "without user data shows this fault. Leave out --random."
            )
        case, outcome = scrambled, scrambled_outcome
    if random or search.case.part.keys is not None:
        case = _with_reference_outputs(case, only_missing_from=outcome.outputs)
    case = replace(with_outputs(case, outcome.outputs), bad_rows=outcome.bad_rows)

    requests = _requests_of(record, search, search.case, outcome.bad_rows)
    size = _size_of(search.case, requests)
    is_server = words_of(record.environment).is_server
    finding = _finding(size, boundaries, baseline.runner.name, is_server=is_server)
    result = Minimized(
        **vars(size),
        original=_size_of(search.original, _requests_of(record, search, search.original, [])),
        boundaries=boundaries,
        ran_on=baseline.runner.name,
        trials=search.trials,
        random_operands_fail=random_fails,
        holds_user_data=not random,
        conclusion=f"{finding} {_on_sharing(random, random_fails)}",
    )
    small = _record_of(record, requests, size, result.conclusion, random)
    return result, case, _without_identities(small) if random else small


def _baseline(record: Record, snapshot: Snapshot, repeat: int) -> Baseline:
    run, failing = run_kernel(None, record, snapshot, repeat, None)
    if baseline := failing or run_reference(snapshot):
        return baseline
    if run.runs:
        why = f"{run.kernel} does not fail on these operands. For a race, raise --repeat"
    else:
        why = f"the kernel cannot run: {run.reason}"
        why += ". Minimise it where the kernel runs" if run.kernel else ""
    raise NanprobeError(
        f"There is no failure to preserve. The reference shows none, and {why}. "
        "`nanprobe replay` says more."
    )


def _try(search: Search, snapshot: Snapshot) -> Outcome | None:
    try:
        return search.run(snapshot)
    except UnavailableError:
        return None


def _try_random(
    search: Search, case: Snapshot, baseline: Baseline
) -> tuple[Snapshot, Outcome | None]:
    """Try the case that seeds alone describe, and then random operands with the model's weights."""
    whole = seeded(case)
    # Random weights may overflow, or route to experts that were not kept. That is not the fault.
    is_fair = baseline.runner.name == "reference" or _is_computable(whole) >= _is_computable(case)
    if is_fair and (outcome := _try(search, whole)) and outcome.failures:
        return whole, outcome
    plain = with_random_operands(case)
    return plain, _try(search, plain)


def _is_computable(case: Snapshot) -> bool:
    try:
        return not ReferenceRunner().run(case).failures
    except UnavailableError:
        return False


def _boundaries(search: Search) -> dict[str, Shorter]:
    """Run the next shorter case for each length. It may fail too, so a pass is not assumed."""
    part, found = search.case.part, {}
    lengths: dict[str, tuple[Shorten, int]] = {
        "kv_len": (search.oldest_keys, len(part.keys or ())),
        "query_len": (search.last_queries, len(part.rows)),
    }
    for name, (shorten, length) in lengths.items():
        if length > 1:
            outcome = _try(search, search.build(shorten(search.case, length - 1)))
            verdict = ("fails" if outcome.failures else "passes") if outcome else "cannot_run"
            found[name] = Shorter(length - 1, verdict)
    return found


def _confirmed(search: Search) -> tuple[Snapshot, Outcome]:
    """Run the smallest case once more, with only the experts that it needs."""
    case = search.build(search.case)
    with contextlib.suppress(UnavailableError):
        pruned = operation_of(case).replay.prune(case)
        if pruned and (outcome := search.run(pruned)).failures:
            return pruned, outcome
    if not (outcome := search.run(case)).failures:
        raise UnavailableError("it fails only now and then. Raise --repeat")
    return case, outcome


def _with_reference_outputs(case: Snapshot, only_missing_from: dict[str, torch.Tensor]) -> Snapshot:
    """Replace stale outputs, which came from other operands, with the reference's."""
    stale = case.outputs.keys() - only_missing_from.keys()
    with contextlib.suppress(UnavailableError), fitting():
        if not stale or reference.reference_for(case).masks_are_zero:
            return case
        rows = reference.reach(case, torch.arange(case.live_rows)).rows
        stages = reference.evaluate(case, rows)
        for name in stale & stages.keys():
            tensor = case.tensors[name].tensor
            tensor[rows, ..., : stages[name].shape[-1]] = stages[name].to(tensor.dtype)
    return case


def _without_identities(record: Record) -> Record:
    requests = record.batch.requests
    renamed = [replace(each, id=f"request-{place}") for place, each in enumerate(requests)]
    known = record.environment
    return replace(
        record,
        batch=replace(record.batch, requests=renamed),
        environment={name: known[name] for name in _ENVIRONMENT if name in known},
        links=[],
    )
