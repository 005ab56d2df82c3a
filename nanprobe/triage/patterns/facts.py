"""What a group's hits looked like. These are counts, with no claim that they are unusual."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from nanprobe.incident.record import Record
from nanprobe.triage.patterns.hits import Hit

_SETTINGS = ("model", "device", "driver", "dtype", "kv_cache_dtype", "quantization")
_SIZES = ("tp_size", "pp_size", "dp_size")


def ranges_of(hits: Sequence[Hit]) -> dict[str, list[int]]:
    """The least and the greatest value, over the hits."""
    values = {
        "kv_len": [request.kv_len for hit in hits for request in hit.requests],
        "batch_size": [hit.batch_size for hit in hits if hit.batch_size > 0],
        "uptime_seconds": [int(hit.uptime) for hit in hits if hit.uptime is not None],
    }
    return {name: [min(each), max(each)] for name, each in values.items() if each}


def counts_of(hits: Sequence[Hit]) -> dict[str, dict[str, int]]:
    """How many hits had each value, the commonest first."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for hit in hits:
        for phase in {request.phase for request in hit.requests}:
            counts["phase"][phase] += 1
    alike = defaultdict(list)
    for hit in hits:
        alike[hit.record.id, *(life.id for life in hit.lives)].append(hit)
    for same in alike.values():
        for name, value in dict.fromkeys(_values(same[0])):
            counts[name][value] += len(same)
    return {
        name: dict(sorted(values.items(), key=lambda item: (-item[1], item[0])))
        for name, values in counts.items()
    }


def _values(hit: Hit) -> Iterator[tuple[str, str]]:
    pairs: list[tuple[str, object]] = [("layer", hit.record.origin.layer)]
    for life in hit.lives:
        pairs += [("rank", life.rank), ("gpu", life.gpu), ("host", life.host)]
    pairs += _set_up(hit.record).items()
    return ((name, str(value)) for name, value in pairs if value is not None)


def _set_up(record: Record) -> dict[str, Any]:
    environment = record.environment
    versions, parallel = (_mapping(environment.get(key)) for key in ("versions", "parallel"))
    layout = " ".join(f"{key[:2]}={parallel[key]}" for key in _SIZES if key in parallel)
    return {
        **{key: environment.get(key) for key in _SETTINGS},
        "parallel": layout + " ep" * bool(parallel.get("expert_parallel")) or None,
        "vllm": versions.get("vllm"),
        "flashinfer": versions.get("flashinfer-python"),
        "torch": versions.get("torch"),
    }


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
