"""Follows each NaN or Inf through ATen operations, back to the one that made it.

The first operation with a non-finite result is often innocent: it makes a mask, or a value that is
thrown away. So every bad tensor carries its origin, and the question is asked only of one that a
module returned.
"""

import linecache
import math
import sys
import traceback
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nanprobe.engines.pytorch import values
from nanprobe.errors import log_failure
from nanprobe.text import clipped

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))
_MASKS = ("attn_mask", "attn_bias")  # as ATen's attention operations call them
_LOWEST = {torch.finfo(each).min for each in (torch.float16, torch.bfloat16, torch.float32)}
_CALL = nn.Module._call_impl.__code__


@dataclass(frozen=True)
class Place:
    """Where in Python an operation was called."""

    file: str = ""  # from its package down, since a whole path may hold a user's name
    line: int = 0
    code: str = ""
    modules: tuple[int, ...] = ()  # the ids of the modules around it, innermost first

    @classmethod
    def of(cls, frames: Sequence[tuple[str, int]], modules: Sequence[int]) -> "Place":
        """Take the first of these frames that lies outside torch and nanprobe."""
        own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
        if not (chosen := own or [frame for frame in frames if "/nn/" in frame[0]]):
            return cls(modules=tuple(modules))
        path, line = Path(chosen[0][0]), chosen[0][1]
        root = next(up for up in (*path.parents, path) if not (up / "__init__.py").exists())
        code = clipped(linecache.getline(str(path), line).strip(), 160)
        return cls(str(path.relative_to(root)), line, code, tuple(modules))


@dataclass(frozen=True, eq=False)
class Made:
    """An operation that made a non-finite value out of sound operands."""

    op: Any
    arguments: dict[str, Any]  # by the names in its schema
    result: Tensor
    position: int  # of that among the operation's results
    place: Place
    is_mask: bool = False  # it made a mask or a constant on purpose, or left memory unwritten
    masked_rows: Tensor | None = None  # flags an operand's rows in which the mask hides everything


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor that was already non-finite: a weight, a state or an argument."""

    memory: values.Memory
    is_mask: bool  # it holds only -Inf, so it may be one


Origin = Made | Given


class Origins(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_paused = False
        self.first: Made | None = None  # that is no mask
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would give up on every frame that runs meanwhile

    def origin_of(self, tensor: Tensor) -> Origin | None:
        """Say where a dense tensor's non-finite values came from, if it has any."""
        least, greatest = values.extremes(tensor)
        if -math.inf < least <= greatest < math.inf:
            return None
        known = self._origins.get(tensor.untyped_storage())
        return known or Given(values.memory_of(tensor), is_mask=greatest < math.inf)

    def stand_in(self, copy: Tensor, original: Tensor) -> None:
        """Let whatever is bad in a copy be laid to the original."""
        if origin := self.origin_of(original):
            self._origins[copy.untyped_storage()] = origin

    def place(self) -> Place:
        """Read the stack, as far as the innermost module's call."""
        frames, modules = [], []
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_code is _CALL:
                modules.append(id(frame.f_locals["self"]))
            elif not modules:
                frames.append((frame.f_code.co_filename, line))
        return Place.of(frames, modules)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or getattr(func, "namespace", "nanprobe") == "nanprobe":
            return func(*args, **kwargs)
        schema = getattr(func, "_schema", None)
        names = [each.name for each in schema.arguments] if schema else map(str, range(len(args)))
        arguments = dict(zip(names, args, strict=False)) | kwargs
        written = [each.name for each in schema.arguments if each.is_write] if schema else []
        targets = [arguments.get(name) for name in written]
        for name in written:  # it is about to lose the values that went in
            arguments[name] = tree_map_only(Tensor, self._copy, arguments.get(name))
        result = func(*args, **kwargs)
        try:
            self._follow(func, arguments, targets, result)
        except Exception:
            log_failure("following an operation")
        return result

    def _copy(self, tensor: Tensor) -> Tensor:
        if (original := values.dense(tensor)) is None or not original.numel():
            return tensor
        try:
            copy = tensor.detach().clone()
        except torch.OutOfMemoryError:  # then the operation seems to have been given its result
            return tensor
        self.stand_in(copy, original)
        return copy

    def _follow(self, op: Any, arguments: dict[str, Any], targets: list[Any], result: Any) -> None:
        # A result that shares an operand's memory is a view, and shares its origin too.
        shared = {values.memory_of(each) for each in _floats(arguments)}
        for position, leaf in enumerate(tree_leaves([result, targets])):
            for output in _floats(leaf):
                if values.memory_of(output) in shared or values.is_finite(output):
                    continue
                shared.add(values.memory_of(output))
                origin = self._decide(op, arguments, output, position)
                self._origins[output.untyped_storage()] = origin
                if isinstance(origin, Made) and not origin.is_mask:
                    self.first = self.first or origin

    def _decide(self, op: Any, arguments: dict[str, Any], output: Tensor, position: int) -> Origin:
        name = name_of(op)
        is_unwritten = "empty" in name
        # These are overwritten, and never read.
        unread = ("out", "self") if name == "copy_" or is_unwritten else ("out",)
        read = list(_floats([each for key, each in arguments.items() if key not in unread]))
        inherited = [origin for each in read if (origin := self.origin_of(each))]
        if fault := next((each for each in inherited if not each.is_mask), None):
            return fault
        only_minus_inf = not values.is_bad(output)
        masked_rows = None if only_minus_inf else _masked_rows(name, arguments)
        # What seemed a mask was none if NaN came of it, and garbage has spread if it was there.
        if inherited and masked_rows is None:
            if only_minus_inf or any(map(values.is_bad, read)):
                return inherited[0]
            if given := next((each for each in inherited if isinstance(each, Given)), None):
                return replace(given, is_mask=False)
        is_constant = not any(isinstance(each, Tensor) for each in tree_leaves(arguments))
        is_mask = is_unwritten or is_constant or (only_minus_inf and _has_mask_value(arguments))
        result = output.detach().clone()
        return Made(op, arguments, result, position, self.place(), is_mask, masked_rows)


def name_of(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op).__name__)


def _floats(tree: Any) -> Iterator[Tensor]:
    tensors = (values.dense(each) for each in tree_leaves(tree))
    return (each for each in tensors if each is not None and each.numel())


def _has_mask_value(arguments: dict[str, Any]) -> bool:
    """Whether an operand is -Inf, or a dtype's lowest number, which masks use in its place."""
    least = [values.extremes(each)[0] for each in _floats(arguments)]
    numbers = [each for each in tree_leaves(arguments) if isinstance(each, float)]
    return any(each == -math.inf or each in _LOWEST for each in least + numbers)


def _masked_rows(name: str, arguments: dict[str, Any]) -> Tensor | None:
    """Flag the rows that a softmax has nothing left in. By hand, one starts with a subtraction."""
    if "attention" in name:
        scores = next((arguments[key] for key in _MASKS if arguments.get(key) is not None), None)
    else:
        scores = arguments.get("self") if "softmax" in name or name in ("sub", "sub_") else None
    if not isinstance(scores, Tensor) or not scores.dim():
        return None
    hidden = ~scores if scores.dtype == torch.bool else scores <= max(_LOWEST)
    rows = hidden.all(arguments.get("dim", -1))
    return rows if rows.any() else None
