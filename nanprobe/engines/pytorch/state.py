"""Remembers what a cache or a recurrent state held before a call changed it.

State is any mutable argument. A call changes it in one of two ways. If it replaces a tensor, a
shallow copy of the dictionary or list around that keeps the old one. If it writes in place, only a
scan beforehand can tell whether a bad value was already there.
"""

import contextlib
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from nanprobe.engines.pytorch import values

Holder = Any  # a list, a dictionary, or an object's __dict__
Copy = list[tuple[list[Holder], list[Holder]]]  # for each argument, its holders and their copies
_IMMUTABLE = frozenset({Tensor, nn.Parameter, type(None), bool, int, float, str, tuple})
_NO_STATE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_DEPTH = 6


class _Held(NamedTuple):
    """A tensor that the state held when this step first saw it."""

    attribute: str
    holder: Holder
    key: Any
    tensor: weakref.ref[Tensor]
    is_finite: bool | None  # None if it was not scanned


class States:
    def __init__(self, *, scans_all: bool) -> None:
        """Without `scans_all`, the caller must keep a copy around each call that replaces some."""
        # By id, each argument of this step. It is held, so that its id stays its own.
        self.seen: dict[int, tuple[object, list[Holder]]] = {}
        self.were_bad = False  # some that was scanned in this step
        self._scans_all = scans_all
        self._held: list[_Held] = []
        self._replaced: set[str] = set()  # attributes such as `keys`, which then need no scan

    def copy(self, arguments: Iterable[Any]) -> Copy:
        copy = []
        for value in arguments:
            if type(value) in _IMMUTABLE:
                continue
            if (known := self.seen.get(id(value))) is None:
                known = self.seen[id(value)] = value, []
                self._look_into([value], "", known[1], 0)
            copy.append((known[1], [holder.copy() for holder in known[1]]))
        return copy

    def _look_into(self, holder: Holder, attribute: str, holders: list[Holder], depth: int) -> None:
        for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
            name = key if type(key) is str else attribute
            if type(item) is Tensor:
                is_finite = None
                if name not in self._replaced and (tensor := values.dense(item)) is not None:
                    is_finite = not tensor.numel() or values.is_finite(tensor)
                    self.were_bad |= not is_finite
                self._held.append(_Held(name, holder, key, weakref.ref(item), is_finite))
            elif type(item) is tuple and depth and depth < _DEPTH:
                self._look_into(item, name, holders, depth + 1)
            elif type(item) not in _IMMUTABLE and depth < _DEPTH:
                inner = item if type(item) in (list, dict) else getattr(item, "__dict__", None)
                if type(inner) in (list, dict) and not isinstance(item, _NO_STATE):
                    holders.append(inner)
                    self._look_into(inner, name, holders, depth + 1)

    def memory(self, *, is_finite: bool) -> set[values.Memory]:
        """Give that of the tensors which came finite into this step, or else of the others."""
        chosen = (x.tensor() for x in self._held if bool(x.is_finite) == is_finite)
        return {values.memory_of(x) for x in map(values.dense, chosen) if x is not None}

    def end_step(self) -> None:
        for each in () if self._scans_all else self._held:
            with contextlib.suppress(LookupError):
                if each.is_finite is not None and each.holder[each.key] is not each.tensor():
                    self._replaced.add(each.attribute)
        self.seen, self._held, self.were_bad = {}, [], False


@contextlib.contextmanager
def rolled_back(copy: Copy) -> Iterator[None]:
    """Put the state back as it was, for the length of the block."""
    pairs = [pair for holders, copies in copy for pair in zip(holders, copies, strict=True)]
    now = [(holder, holder.copy()) for holder, _ in pairs]
    try:
        _fill(pairs)
        yield
    finally:
        _fill(now)


def _fill(pairs: list[tuple[Holder, Holder]]) -> None:
    for holder, contents in pairs:
        holder.clear()
        (holder.update if isinstance(holder, dict) else holder.extend)(contents)
