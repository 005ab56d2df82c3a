"""What a group's hits looked like. These are counts, with no claim that they are unusual."""

from collections import Counter
from collections.abc import Iterable, Sequence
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
    counts: dict[str, Counter[str]] = {}

    def add(name: str, values: Iterable[object], count: int = 1) -> None:
        for value in {str(value) for value in values if value is not None}:
            counts.setdefault(name, Counter())[value] += count

    for hit in hits:
        add("phase", (request.phase for request in hit.requests))
        add("layer", [hit.record.origin.layer])
        add("rank", (life.rank for life in hit.lives))
        add("gpu", (life.gpu for life in hit.lives))
        add("host", (life.host for life in hit.lives))
    records = {hit.record.id: hit.record for hit in hits}
    for name, count in Counter(hit.record.id for hit in hits).items():
        for key, value in _set_up(records[name]).items():
            add(key, [value], count)
    return {
        name: dict(sorted(values.items(), key=lambda item: (-item[1], item[0])))
        for name, values in counts.items()
    }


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
