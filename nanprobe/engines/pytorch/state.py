"""Remembers what a cache or a recurrent state held before a call changed it.

State is any mutable argument. A call changes it in one of two ways. If it replaces a tensor, a
shallow copy of the dictionary or list around that keeps the old one. If it writes in place, only a
scan beforehand can tell whether a bad value was already there.
"""

import contextlib
import operator
import types
import weakref
from collections.abc import Iterable
from copy import copy as shallow_copy
from typing import Any, NamedTuple

from torch import Tensor, nn

from nanprobe.engines.pytorch import values

Holder = Any  # a list, a dictionary, or an object's __dict__
Copy = list[tuple[list[Holder], list[Holder]]]  # holders, and their copies
_ByKind = dict[Any, list[Holder]]
_IMMUTABLE = frozenset({Tensor, nn.Parameter, type(None), bool, int, float, str, tuple})
_NO_STATE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
# By its memory, each tensor that came finite into a step. If it is small, also what it held then.
Earlier = dict[values.Memory, Tensor | None]
_DEPTH = 6
_SMALL_BYTES = 1 << 20


class _Held(NamedTuple):
    """A tensor that the state held when this step first saw it."""

    attribute: str
    holder: Holder
    key: Any
    tensor: weakref.ref[Tensor]
    is_finite: bool | None  # None if it was not scanned
    copy: Tensor | None


class States:
    def __init__(self, *, scans_all: bool) -> None:
        """Without `scans_all`, the caller must keep a copy around each call that replaces some."""
        # By id, each argument of this step. It is held, so that its id stays its own.
        self.seen: dict[int, tuple[object, _ByKind]] = {}
        self.were_bad = False  # some that was scanned in this step
        self._scans_all = scans_all
        self._held: list[_Held] = []
        self._visited: set[int] = set()
        self._replaced: set[str] = set()  # attributes such as `keys`, which then need no scan

    def copy(self, arguments: Iterable[Any]) -> Copy:
        copy = []
        for value in arguments:
            if type(value) in _IMMUTABLE:
                continue
            if (known := self.seen.get(id(value))) is None:
                known = self.seen[id(value)] = value, {dict: [], list: []}
                self._visited.clear()
                self._look_into([value], "", known[1], 0)
            for kind, holders in known[1].items():
                copy.append((holders, [*map(kind.copy, holders)]))
        return copy

    def _look_into(self, holder: Holder, attribute: str, holders: _ByKind, depth: int) -> None:
        for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
            name = key if type(key) is str else attribute
            if type(item) is Tensor:
                is_finite = copy = None
                if name not in self._replaced and (tensor := values.dense(item)) is not None:
                    is_finite = not tensor.numel() or values.is_finite(tensor)
                    copy = small_copy(tensor)
                    self.were_bad |= not is_finite
                self._held.append(_Held(name, holder, key, weakref.ref(item), is_finite, copy))
            elif type(item) is tuple and depth and depth < _DEPTH:
                self._look_into(item, name, holders, depth + 1)
            elif type(item) not in _IMMUTABLE and depth < _DEPTH:
                inner = item if type(item) in (list, dict) else getattr(item, "__dict__", None)
                if type(inner) in (list, dict) and not isinstance(item, _NO_STATE):
                    if id(inner) in self._visited:
                        continue
                    self._visited.add(id(inner))
                    holders[type(inner)].append(inner)
                    self._look_into(inner, name, holders, depth + 1)

    def earlier(self) -> Earlier:
        return {memory: each.copy for memory, each in self._alive() if each.is_finite}

    def unproven(self) -> set[values.Memory]:
        """Give the memory of the tensors that came into this step, and may have been bad then."""
        return {memory for memory, each in self._alive() if not each.is_finite}

    def _alive(self) -> list[tuple[values.Memory, _Held]]:
        tensors = ((values.dense(each.tensor()), each) for each in self._held)
        return [(values.memory_of(tensor), each) for tensor, each in tensors if tensor is not None]

    def end_step(self) -> None:
        for each in () if self._scans_all else self._held:
            with contextlib.suppress(LookupError):
                if each.is_finite is not None and each.holder[each.key] is not each.tensor():
                    self._replaced.add(each.attribute)
        self.seen, self._held, self.were_bad = {}, [], False


def small_copy(tensor: Tensor) -> Tensor | None:
    return tensor.detach().clone() if tensor.nbytes <= _SMALL_BYTES else None


def rewound(value: Any, copy: Copy) -> Any:
    """Rebuild an argument as it was. Nothing is changed, and whatever still is so is shared."""
    before = {
        id(x): was for holders, copies in copy for x, was in zip(holders, copies, strict=True)
    }

    def rebuild(item: Any) -> Any:
        holder: Any = item if type(item) in (tuple, list, dict) else getattr(item, "__dict__", None)
        if type(item) is not tuple and id(holder) not in before:
            return item
        was = before.pop(id(holder), holder)  # once, since it may refer to itself
        keys = [*was] if isinstance(was, dict) else range(len(was))
        parts = [rebuild(was[key]) for key in keys]
        now = [*holder.values()] if isinstance(holder, dict) else holder
        if len(parts) == len(now) and all(map(operator.is_, parts, now)):
            return item
        contents = dict(zip(keys, parts, strict=True)) if isinstance(was, dict) else parts
        if holder is item:
            return tuple(parts) if isinstance(item, tuple) else contents
        twin = shallow_copy(item)
        twin.__dict__ = contents
        return twin

    return rebuild(value)
