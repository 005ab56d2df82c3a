"""The smallest case that still fails, as a snapshot with a record of its own."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch

from nanprobe import reference
from nanprobe.errors import NanprobeError
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import routing
from nanprobe.reference.base import UnavailableError, fitting
from nanprobe.replay import anonymous, minimized, run_kernel, run_reference
from nanprobe.replay.launching import with_outputs
from nanprobe.replay.minimized import Minimized, Shorter
from nanprobe.replay.search import Search, Shorten
from nanprobe.replay.trials import Baseline, Outcome


def minimize(
    record: Record, snapshot: Snapshot, on_trial: Callable[[int], None], repeat: int, random: bool
) -> tuple[Minimized, Snapshot, Record]:
    """`random` asks for the case with random operands."""
    baseline = _baseline(record, snapshot, repeat)
    try:
        with fitting():
            search = Search(record, baseline, on_trial)
            search.shrink()
            boundaries = _boundaries(search)
            case, outcome = _confirmed(search)
            scrambled = anonymous.with_random_operands(case)
    except UnavailableError as error:
        raise NanprobeError(f"This call cannot be made smaller, because {error}.") from None
    scrambled_outcome = _try(search, scrambled)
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

    requests = minimized.requests_of(record, search, search.case, outcome.bad_rows)
    size = minimized.size_of(search.case, requests)
    finding = minimized.finding(size, boundaries, baseline.runner.name)
    result = Minimized(
        **vars(size),
        original=minimized.size_of(
            search.original, minimized.requests_of(record, search, search.original, [])
        ),
        boundaries=boundaries,
        ran_on=baseline.runner.name,
        trials=search.trials,
        random_operands_fail=random_fails,
        holds_user_data=not random,
        conclusion=f"{finding} {minimized.on_sharing(random, random_fails)}",
    )
    small = minimized.record_of(record, requests, size, result.conclusion, random)
    return result, case, anonymous.without_identities(small) if random else small


def _baseline(record: Record, snapshot: Snapshot, repeat: int) -> Baseline:
    run, failing = run_kernel(None, record, snapshot, repeat, None)
    if baseline := failing or run_reference(snapshot):
        return baseline
    if run.runs:
        why = f"{run.kernel} does not fail on these operands. For a race, raise --repeat"
    else:
        why = f"the kernel cannot run: {run.reason}. Minimise it where the kernel runs"
    raise NanprobeError(
        f"There is no failure to preserve. The reference shows none, and {why}. "
        "`nanprobe replay` says more."
    )


def _try(search: Search, snapshot: Snapshot) -> Outcome | None:
    try:
        return search.run(snapshot)
    except UnavailableError:
        return None


def _boundaries(search: Search) -> dict[str, Shorter]:
    """Failure need not be monotonic, so the next shorter case is run and not assumed."""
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
    """The smallest case, run once more. It keeps only the experts that it needs."""
    case = search.build(search.case)
    with contextlib.suppress(UnavailableError):
        if anonymous.kept_experts(case):
            chosen = routing.experts_of_bad_rows(case).values()
            used = {None, *(expert for experts in chosen for expert in experts)}
            kept = {
                name: e for name, e in case.tensors.items() if anonymous.expert_of(name) in used
            }
            if (outcome := search.run(pruned := replace(case, tensors=kept))).failures:
                return pruned, outcome
    if not (outcome := search.run(case)).failures:
        raise UnavailableError("it fails only now and then. Raise --repeat")
    return case, outcome


def _with_reference_outputs(case: Snapshot, only_missing_from: dict[str, torch.Tensor]) -> Snapshot:
    """The recorded outputs came from other operands."""
    stale = case.with_role("output").keys() - only_missing_from.keys()
    if not stale or case.operation == "sampler":
        return case
    with contextlib.suppress(UnavailableError), fitting():
        rows = reference.reach(case, torch.arange(case.live_rows)).rows
        stages = reference.evaluate(case, rows)
        for name in stale & stages.keys():
            tensor = case.tensors[name].tensor
            tensor[rows, ..., : stages[name].shape[-1]] = stages[name].to(tensor.dtype)
    return case
