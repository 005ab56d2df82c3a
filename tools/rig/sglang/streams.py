"""Streams and events that run nothing, but give a graph the order that a GPU might.

SGLang launches a shared expert after the routed ones, which overwrite its input, on a stream that
forked before them. So what a side stream records moves to where it last waited.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from rig import graph_pool, graphs
from rig.sglang.patches import nothing

_numbers = itertools.count(1)


class Event:
    __init__ = record = synchronize = nothing

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current()).wait_event(self)

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: "Event") -> float:
        return 1.0


class Stream:
    synchronize = nothing
    device, device_index, priority = torch.device("cpu"), 0, 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self.stream_id = self.cuda_stream = next(_numbers)
        self._graph: graphs.Graph | None = None
        self._fork = 0  # where in that graph its next kernels may run
        self._first: int | None = None  # of those that it has recorded and not yet moved

    def wait_stream(self, _: object) -> None:
        is_recording = self._first is not None
        self.settle()
        self._graph = graphs.capturing()
        self._fork = len(self._graph.names) if self._graph else 0
        self._first = self._fork if is_recording else None

    wait_event = wait_stream

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def query(self) -> bool:
        return True

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def branch(self) -> None:
        if self._graph and self._graph is graphs.capturing():
            self._first = len(self._graph.names)

    def settle(self) -> None:
        if self._first is not None and self._graph and self._graph is graphs.capturing():
            self._fork += self._graph.move_last(self._first, self._fork)
        self._first = None

    def __enter__(self) -> "Stream":
        _stack.append(self)
        graph_pool.stream = self.stream_id
        return self

    def __exit__(self, *_: object) -> None:
        _stack.pop()
        graph_pool.stream = current().stream_id


_stack = [Stream()]


def current(*_: Any, **__: Any) -> Stream:
    return _stack[-1]


@contextlib.contextmanager
def _on(stream: Stream | None) -> Iterator[None]:
    if stream is None or stream is current():
        yield
        return
    stream.branch()
    with stream:
        yield
    stream.settle()


class Context:
    """SGLang enters one of these many times."""

    def __init__(self, stream: Stream | None) -> None:
        self._stream, self._open = stream, list[Any]()

    def __enter__(self) -> None:
        self._open.append(_on(self._stream))
        self._open[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)


def replacements() -> dict[str, Any]:
    return {
        "Stream": Stream,
        "Event": Event,
        "stream": Context,
        "StreamContext": Context,
        "current_stream": current,
        "default_stream": lambda *_: _stack[0],
        "set_stream": lambda stream: _stack.__setitem__(-1, stream),
    }
