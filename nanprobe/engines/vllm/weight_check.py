"""Decides when the weights are checked: at load, and after each wake-up and reload.

None of these is a step, and vLLM itself waits for the device in each of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.weight_scan import Scanner
from nanprobe.errors import log, log_failure

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_LISTED = 8


def follow(worker: Worker, note: Callable[[str, str], None]) -> None:
    """`note` adds an event to the timeline."""
    schedule = _Schedule(worker, note)
    for method, before in (
        ("sleep", schedule.sleeping),
        ("discard", schedule.discarding),
        ("reset_weights", schedule.emptied),
        ("start_weight_update", schedule.emptied),
    ):
        if hasattr(worker, method):
            observe(worker, method, before=before)
    for method, after in (
        ("wake_up", schedule.woken),
        ("reload_weights", schedule.reloaded),
        ("finish_weight_update", schedule.reloaded),
    ):
        if hasattr(worker, method):
            observe(worker, method, after=after)
    try:
        if worker.vllm_config.load_config.load_format == "dummy":
            schedule.emptied()
        schedule.check("loading")
    except Exception:
        log_failure("the check of the weights")


class _Schedule:
    def __init__(self, worker: Worker, note: Callable[[str, str], None]) -> None:
        self._worker, self._note = worker, note
        self._scanner = Scanner()
        self._is_asleep = False  # unmapped, so that a read would crash the worker
        self._awaits_reload = False  # zero or half written, and rightly so

    def sleeping(self, level: int = 1) -> None:
        self._is_asleep = True
        self._awaits_reload |= level == 2

    def discarding(self, tags: Sequence[str]) -> None:
        if "weights" in tags:
            self._is_asleep = self._awaits_reload = True

    def emptied(self, *_: Any, **__: Any) -> None:
        self._awaits_reload = True

    def woken(self, _: Any, tags: Sequence[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            self._is_asleep = False
        self.check("waking up")

    def reloaded(self, *_: Any, **__: Any) -> None:
        self._awaits_reload = False
        self.check("a reload")

    def check(self, occasion: str) -> None:
        if self._is_asleep or self._awaits_reload:
            return
        report = self._scanner.run(self._worker.get_model())
        if report.unread:
            self._note(
                "weight_check_cut_short", f"after {occasion}: {report.unread} tensors not read"
            )
        if report.faults:
            text = "; ".join(report.faults[:_LISTED])
            if len(report.faults) > _LISTED:
                text += f"; and {len(report.faults) - _LISTED:,} more"
            self._note("bad_weight", f"after {occasion}: {text}")
            log.warning("nanprobe: bad weights after %s: %s.", occasion, text)
