"""A record's batch in words and as a table, which `show` and the reports share."""

from collections.abc import Callable

from nanprobe.engines.profile import words_of
from nanprobe.incident.record import Record, Request
from nanprobe.text import counted

_GRAPHS = {
    "none": "run without CUDA graphs",
    "full": "run as one CUDA graph",
    "piecewise": "run as piecewise CUDA graphs",
}


def describe_batch(record: Record) -> str:
    """Give such as "23 tokens of 2 requests, padded to 24, run as one CUDA graph"."""
    batch, words = record.batch, words_of(record.environment)
    requests = counted(len(batch.requests), words.request)
    if not words.is_server:
        return requests
    padded = f", padded to {batch.padded_tokens:,}" if batch.padded_tokens > batch.tokens else ""
    graph = _GRAPHS.get(batch.graph_mode, f"run in the CUDA graph mode {batch.graph_mode}")
    return f"{counted(batch.tokens, 'token')} of {requests}{padded}, {graph}"


def request_columns(record: Record) -> dict[str, Callable[[Request], object]]:
    """Give each heading that follows a request's id in a table, and how to fill its column."""
    words = words_of(record.environment)
    columns: dict[str, Callable[[Request], object]] = {}
    if words.is_server:
        columns[words.phase] = lambda each: each.phase
    if words.is_server or any(each.query_len != each.kv_len for each in record.batch.requests):
        columns[words.query_length] = lambda each: each.query_len
    columns[words.length] = lambda each: each.kv_len
    columns["hit"] = lambda each: "yes" if each.affected else "no"
    return columns
