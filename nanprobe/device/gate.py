"""Keeps background threads off the device while any thread captures a CUDA graph.

In CUDA's default capture mode even an event query from another thread ruins the capture. Every
capture goes through two methods of `torch.cuda.CUDAGraph`, so those are what is watched.
"""

import functools
import threading
from typing import Any

import torch

_changed = threading.Condition()
_capturing: set[int] = set()  # graphs, by id


def watch_captures() -> None:
    """Wrap the two methods, once for the life of the process."""
    graph: Any = torch.cuda.CUDAGraph
    if hasattr(graph.capture_begin, "nanprobe_gate"):
        return
    begin, end = graph.capture_begin, graph.capture_end

    @functools.wraps(begin)
    def capture_begin(self: object, *args: Any, **kwargs: Any) -> Any:
        with _changed:  # waits for at most one chunk of a drain
            _capturing.add(id(self))
        try:
            return begin(self, *args, **kwargs)
        except BaseException:
            _finish(self)
            raise

    @functools.wraps(end)
    def capture_end(self: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        finally:
            _finish(self)

    vars(capture_begin)["nanprobe_gate"] = True
    graph.capture_begin, graph.capture_end = capture_begin, capture_end


def is_capturing() -> bool:
    return bool(_capturing)


class device_access:
    """Wait until no capture runs, and hold off the next one meanwhile."""

    def __enter__(self) -> None:
        _changed.acquire()
        try:
            while _capturing:
                _changed.wait()
        except BaseException:
            _changed.release()
            raise

    def __exit__(self, *_: object) -> None:
        _changed.release()


def _finish(graph: object) -> None:
    with _changed:
        _capturing.discard(id(graph))
        _changed.notify_all()
