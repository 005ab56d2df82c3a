"""Notes which tactic FlashInfer's autotuner gives each call, so that replay can use the same one.

The tuner picks by timing, so another start may pick otherwise, and a fault of one tactic would then
vanish. Under a CUDA graph the choice is made once, at capture. A site therefore hands its probe a
number that stands for the choice, as the value `tactics`, and `spell_out` puts the choice back.
"""

import functools
import sys
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nanprobe.engines.common.patching import observe
from nanprobe.incident.snapshot import Snapshot

VALUE = "tactics"
_Choices = tuple[tuple[str, str, Any], ...]  # each has an op, a runner's class and a tactic
_numbers: dict[_Choices, int] = {(): 0}
_lock = threading.Lock()


class _Call(threading.local):
    choices: _Choices | None = None


_call = _Call()


def start() -> None:
    """Begin to note this thread's choices. Call it just before the watched call."""
    _call.choices = ()
    if (tuner := getattr(sys.modules.get("flashinfer.autotuner"), "AutoTuner", None)) is not None:
        _follow(tuner)


def so_far() -> int:
    """Give the number that stands for the choices since `start`."""
    with _lock:
        return _numbers.setdefault(_call.choices or (), len(_numbers))


def finish() -> int:
    """Like `so_far`, and stop noting."""
    number, _call.choices = so_far(), None
    return number


def spell_out(snapshot: Snapshot) -> Snapshot:
    """Replace the number among a snapshot's scalars with a runner and a tactic for each op."""
    scalars = dict(snapshot.scalars)
    with _lock:
        choices = list(_numbers)[scalars.pop(VALUE, 0)]
    if choices:
        scalars[VALUE] = {op: [runner, tactic] for op, runner, tactic in choices}
    return replace(snapshot, scalars=scalars)


@functools.cache
def _follow(tuner: type) -> None:
    observe(tuner, "choose_one", after=_note)


def _note(chosen: tuple[Any, Any], tuner: Any, custom_op: str, *_: Any, **__: Any) -> None:
    if _call.choices is not None:
        runner, tactic = chosen
        _call.choices += ((custom_op, type(runner).__name__, _plain(tactic)),)


def _plain(tactic: Any) -> Any:
    """Convert a tactic to what JSON can hold. Some are arrays of FlashInfer's C++ bindings."""
    if tactic is None or isinstance(tactic, bool | int | float | str):
        return tactic
    return tuple(map(_plain, tactic)) if isinstance(tactic, Iterable) else repr(tactic)
