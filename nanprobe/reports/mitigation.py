"""What to do about a fault until it is fixed, where the record shows something that can work."""

from collections.abc import Iterator

from nanprobe.engines.profile import Alternatives, profile_of, words_of
from nanprobe.incident import Cause
from nanprobe.incident.ranks import Event
from nanprobe.incident.record import Record
from nanprobe.operations import kind_named

_OF_THE_KERNEL = (Cause.COMPUTED, Cause.MISMATCH, Cause.CACHE_TAIL, Cause.PADDING_LEAK)
_OUT_OF_RANGE = (Cause.OVERFLOW, Cause.COMPUTED)
_WIDER = (
    "Compute in a dtype with a wider range: model.to(torch.bfloat16) in place of float16, or "
    "model.double() in place of bfloat16 and float32. Under autocast, change its dtype."
)


def mitigation_of(event: Event) -> list[str]:
    """Give the advice for an event. One that only read bad KV blocks gets their writer's too."""
    events = [event.writer, event] if event.writer else [event]
    return list(dict.fromkeys(line for each in events for line in mitigation(each.origin.record)))


def mitigation(record: Record) -> list[str]:
    """Give a sentence for each thing to try, the most direct first."""
    if not words_of(record.environment).is_server:
        return [_WIDER] if record.cause == Cause.OVERFLOW else []
    if record.cause == Cause.MANUAL:
        return []
    if record.by_request:
        return ["Change the request's sampling parameters. The server needs no change."]
    alternatives = profile_of(record.environment).alternatives(record)
    return [*_for_the_cause(record, alternatives), *_containment(record, alternatives)]


def _for_the_cause(record: Record, can: Alternatives) -> Iterator[str]:
    cause = record.cause
    if cause == Cause.OVERFLOW and can.bfloat16 and record.environment.get("dtype") == "float16":
        yield f"Serve with {can.bfloat16}, whose range is far wider than float16's."
    if cause in _OUT_OF_RANGE and can.wider_cache:
        yield f"Serve with {can.wider_cache}, which doubles the memory that each token takes."
    if cause == Cause.PADDING_LEAK and can.no_graphs and record.batch.graph_mode != "none":
        yield f"Serve with {can.no_graphs}. That is slower, but pads no batch for a CUDA graph."
    if cause in _OF_THE_KERNEL and can.backend_option:
        yield _other_backend(record, can)
    if cause == Cause.BAD_WEIGHT:
        yield "Check that weight in its checkpoint. If it is sound there, restart the server."
    if cause == Cause.CACHE and not record.contained:
        what = "states" if kind_named(record.origin.kind).has_state else "KV blocks"
        yield f"Restart the server, to clear the bad {what} from its cache."


def _other_backend(record: Record, can: Alternatives) -> str:
    option, engine = can.backend_option, profile_of(record.environment).title
    if can.backends:
        first, *rest = can.backends
        others = f" {engine} also allows {' or '.join(rest[:3])}." if rest else ""
        return f"Serve with {option} {first}, to use another kernel there.{others}"
    if can.backends is None:
        return (
            f"Try another kernel there, with {option}. The record does not say which ones "
            f"{engine} allows for this model and GPU."
        )
    return f"No other value of {option} is known to suit this model and GPU."


def _containment(record: Record, can: Alternatives) -> Iterator[str]:
    is_on = record.contained or record.environment.get("contain", "off") != "off"
    spoils_replies = record.origin.model == "target" and (record.batch.affected or record.feeds)
    # A mismatch is finite, and is found long after its step.
    if can.can_contain and spoils_replies and not is_on and record.cause != Cause.MISMATCH:
        yield (
            "Set NANPROBE_CONTAIN=retry on the server. A request that is hit is then computed "
            "again, or ends with an error, and its NaN leaves the KV cache."
        )
