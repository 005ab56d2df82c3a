"""Finds the tensors in a call's arguments or result, and scans them on whatever device they are."""

import math
import numbers
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nanprobe.numerics.formats import FLOATS

_MOST_OBJECTS = 2048  # that are looked into, since a result may refer to half the process
_ORDINARY = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FOLLOW_NO_FURTHER = (
    *(type(None), str, bytes, numbers.Integral, Enum, range, slice, torch.dtype, torch.device),
    *(nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType),
)
Memory = tuple[torch.device, int]
Extremes = tuple[float, float]  # the least and the greatest value. Both are NaN if any value is


class Found(NamedTuple):
    name: str  # as Python would spell it, such as cache.layers[1].keys
    value: Any  # a tensor, or something that cannot be looked into
    is_in_object: bool  # and not just in tuples, lists and mappings


def walk(value: Any, name: str, skip: Container[int] = ()) -> Iterator[Found]:
    """Yield all that may hold a bad float, in order. Objects whose id is in `skip` are left out."""
    stack = [Found(name, value, is_in_object=False)] if _may_matter(value) else []
    visited: dict[int, object] = {}  # each is held, so that its id stays its own
    while stack:
        name, value, is_in_object = found = stack.pop()
        if isinstance(value, Tensor):
            yield found
        elif isinstance(value, float | complex | np.ndarray | np.number):
            # An object's plain infinity is one of its settings, such as a bound.
            is_setting = is_in_object and isinstance(value, float) and math.isinf(value)
            if (array := np.array(value)).dtype.kind in "fc" and not is_setting:
                yield found._replace(value=torch.from_numpy(array))
        elif id(value) not in skip and id(value) not in visited:
            visited[id(value)] = value
            items: Iterable[tuple[Any, Any]]
            if isinstance(value, Mapping | tuple | list | set | frozenset):
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                step = "[{!r}]"
            elif (fields := _attributes(value)) is not None and len(visited) <= _MOST_OBJECTS:
                items, step, is_in_object = fields.items(), ".{}", True
            else:
                yield found
                continue
            parts = [(name + step.format(key), x) for key, x in items if _may_matter(x)]
            stack += [Found(*each, is_in_object) for each in reversed(parts)]


def _may_matter(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return not isinstance(value, _FOLLOW_NO_FURTHER)


def _attributes(value: object) -> dict[str, Any] | None:
    slots = [
        name
        for owner in type(value).__mro__
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(owner)
    ]
    if not slots and not hasattr(value, "__dict__"):
        return None
    return getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}


def floats_in(value: Any, name: str = "", skip: Container[int] = ()) -> Iterator[Found]:
    """Yield the float tensors that can be scanned, as `dense` gives them."""
    for found in walk(value, name, skip):
        if (tensor := dense(found.value)) is not None and tensor.numel():
            yield found._replace(value=tensor)


def first_float(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Give a call's first argument if it is a float tensor, which is what it works on."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    tensor = dense(first)
    return tensor if tensor is not None and tensor.numel() else None


def dense(value: Any) -> Tensor | None:
    """View a tensor's values as a plain tensor of real floats, or give None if it has no such."""
    if type(value) is Tensor and value.dtype in _ORDINARY and is_plain(value):
        return value
    if not isinstance(value, Tensor) or not may_hold_floats(value) or value.is_meta:
        return None
    if value.is_nested or value.layout not in (torch.strided, torch._mkldnn):  # type: ignore[attr-defined]
        return dense((value.coalesce() if value.is_sparse else value).values())
    if value.is_complex():
        return dense(torch.view_as_real(value.resolve_conj()))
    # A subclass that dispatches for itself, such as a DTensor, may start a collective.
    is_wrapper = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or nn.parameter.is_lazy(value) or value.dtype not in FLOATS:
        return None
    return value.detach().as_subclass(Tensor) if is_plain(value) else None


def is_plain(tensor: Tensor) -> bool:
    """Whether it has strided memory of its own, unlike a meta tensor or one inside `vmap`."""
    try:
        return not tensor.is_nested and (tensor.data_ptr() != 0 or not tensor.numel())
    except RuntimeError:
        return False


def may_hold_floats(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex()


def extremes(tensor: Tensor) -> Extremes:
    """Scan a dense tensor in one pass. On a GPU this waits for the device."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    least, greatest = (tensor if tensor.itemsize > 1 else tensor.float()).aminmax()
    return least.item(), greatest.item()


def is_bad(tensor: Tensor) -> bool:
    """Whether it holds NaN or +Inf, which no mask does."""
    return not extremes(tensor)[1] < math.inf


def is_finite(tensor: Tensor) -> bool:
    least, greatest = extremes(tensor)
    return -math.inf < least <= greatest < math.inf


def _comparable(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.itemsize > 1 else tensor.detach().float()


def damage(tensor: Tensor) -> Tensor:
    """Flag the bad values: NaN and +Inf, or -Inf if there is nothing else."""
    values = _comparable(tensor)
    return ~(values < math.inf) if is_bad(values) else values.isinf()


def first_bad(tensor: Tensor) -> list[int]:
    """Give the index of the first bad value."""
    flat = damage(tensor).flatten().byte().argmax().item()
    return [int(each) for each in np.unravel_index(int(flat), tensor.shape)]


def count_bad(tensor: Tensor) -> str:
    """Say what is bad in it, such as "3 NaN and 1 +Inf"."""
    values = _comparable(tensor)
    tests = {"NaN": torch.isnan, "+Inf": torch.isposinf, "-Inf": torch.isneginf}
    counts = {kind: int(test(values).count_nonzero()) for kind, test in tests.items()}
    return " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def finite_peak(tensor: Tensor) -> float:
    values = _comparable(tensor)
    return max(map(abs, extremes(values.nan_to_num(0, 0, 0))))


def memory_of(tensor: Tensor) -> Memory:
    """Identify a dense tensor's storage, which its views share."""
    return tensor.device, tensor.untyped_storage().data_ptr()


def kind_of(value: Any) -> str:
    """Name the kind of something that cannot be scanned."""
    if type(value) is Tensor:
        return "a tensor with no memory of its own"
    return f"its type, {type(value).__name__},"
