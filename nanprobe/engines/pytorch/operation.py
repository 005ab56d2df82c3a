"""Says why one ATen operation made a non-finite value, and keeps its operands."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from nanprobe.engines.pytorch import saving, values
from nanprobe.engines.pytorch.origins import Made, name_of
from nanprobe.engines.pytorch.rerun import keeping_global_state
from nanprobe.incident import Cause, Role
from nanprobe.incident.record import SnapshotStatus
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import dtype_name
from nanprobe.operations.aten import ATEN, table
from nanprobe.operations.common.diagnosis import Finding
from nanprobe.text import counted, magnitude

_SMALL_BYTES = 4 << 20
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")  # they soon outgrow any wider dtype too


def narrowed(made: Made) -> Made:
    """Cut a large call down to the first bad index of each leading axis, where that fails alike."""
    for axis in range(made.result.dim() - 1):
        tensors = _tensors(made)
        if sum(each.nbytes for each in (made.result, *tensors.values())) <= _SMALL_BYTES:
            break
        at = saving.bad_rows(made.result.movedim(axis, 0))[0]
        size, dims = made.result.shape[axis], made.result.dim()
        names = [key for key, x in tensors.items() if x.dim() == dims and x.shape[axis] == size]
        # Which operands share the result's axis depends on the operation, so it is tried out.
        for chosen in (names, names[:1], names[1:2]):
            parts = {name: tensors[name].narrow(axis, at, 1) for name in chosen}
            part = made.result.narrow(axis, at, 1)
            trial = replace(made, arguments=made.arguments | parts, result=part)
            again = _run(trial) if parts else None
            if again is not None and values.damage(again).equal(values.damage(part)):
                made = trial
                break
    return made


def explain(made: Made, small: Made) -> Finding:
    """Decide the cause. `small` is the same call, narrowed."""
    result, place = made.result, made.place
    where = f", at {place.file}:{place.line}" if place.file else ""
    lines = [f"The operation is {_label(made)}{where}{f': {place.code}' if place.code else '.'}"]
    if "empty" in name_of(made.op):
        why = "Either they were never written, or a kernel from outside ATen wrote them."
        return Finding(Cause.COMPUTED, [*lines, f"It only allocated the bad values. {why}"])
    lines.append(
        f"Its result, of shape {[*result.shape]} in {dtype_name(result.dtype)}, has "
        f"{values.count_bad(result)}."
    )
    if (rows := made.masked_rows) is not None:
        lines.append(
            f"In {counted(int(rows.sum()), 'row')} of the scores, the first at index "
            f"{rows.nonzero()[0].tolist()}, every position is masked, and softmax has no value "
            "there. A padding token that may attend only to other padding has such a row."
        )
        return Finding(Cause.MASKED_ROW, lines)
    floats = {
        name: x
        for name, each in _tensors(made).items()
        if (x := values.dense(each)) is not None and x.numel()
    }
    if peaks := [f"{magnitude(values.finite_peak(x))} in {name}" for name, x in floats.items()]:
        lines.append(f"The largest finite magnitude in its operands is {', '.join(peaks)}.")
    cause, why = _in_a_wider_dtype(small)
    return Finding(cause, [*lines, why] if why else lines)


def _in_a_wider_dtype(made: Made) -> tuple[Cause, str]:
    dtype = made.result.dtype
    wide, limit = table.wider(dtype), torch.finfo(dtype).max
    ceiling = f"the {dtype_name(dtype)} limit of {magnitude(limit)}"
    again = _run(made, wide) if wide != dtype else None
    if again is not None and not (values.damage(again) & values.damage(made.result)).any():
        start = f"In {dtype_name(wide)} the result"
        if (peak := values.finite_peak(again)) > limit:
            return Cause.OVERFLOW, f"{start} reaches {magnitude(peak)}, beyond {ceiling}."
        return Cause.COMPUTED, (
            f"{start} is finite and within range, so either a value inside the operation "
            "overflowed, or its kernel is at fault."
        )
    if table.pure_name(name_of(made.op)) in _EXPONENTIALS:
        return Cause.OVERFLOW, f"The true result is finite, and beyond {ceiling}."
    if again is None:
        return Cause.COMPUTED, ""
    return Cause.COMPUTED, f"In {dtype_name(wide)} it is non-finite too, so this is no overflow."


def can_be_replayed(made: Made) -> bool:
    return made.op.namespace == "aten" and table.pure_name(name_of(made.op)) in table.NAMES


def save(made: Made, of_module: dict[str, Any], room: int) -> tuple[Snapshot, SnapshotStatus]:
    tensors = _tensors(made)
    operands = {"output": (Role.OUTPUT, made.result)}
    for name, tensor in tensors.items():
        operands[name] = Role.INPUT if tensor.is_floating_point() else Role.INDEX, tensor
    scalars = of_module | table.describe(_label(made), made.arguments, made.position)
    scalars |= {"file": made.place.file, "line": made.place.line}
    snapshot, status = saving.save(ATEN.name, operands, scalars, made.result, room)
    # An operand's rows need not be the result's, and its -Inf was found to be a mask.
    kept = {name: replace(x, axis=None, masked=True) for name, x in snapshot.tensors.items()}
    if output := snapshot.tensors.get("output"):
        kept["output"] = replace(output, masked=values.is_bad(made.result))
    return replace(snapshot, tensors=kept), status


def _label(made: Made) -> str:
    return f"{made.op.namespace}.{name_of(made.op)}"


def _tensors(made: Made) -> dict[str, Tensor]:
    plain = ((name, each) for name, each in made.arguments.items() if isinstance(each, Tensor))
    return {name: x for name, x in plain if name != "out" and values.is_plain(x)}


def _run(made: Made, wide: torch.dtype | None = None) -> Tensor | None:
    """Run the operation on copies. Give None if it fails, or is not ATen's and may not be pure."""

    def copy(value: object) -> object:
        if isinstance(value, Tensor):
            return value.detach().to(table.widened(value.dtype, wide), copy=True)
        return table.widened(value, wide) if isinstance(value, torch.dtype) else value

    device = made.result.device
    if made.op.namespace != "aten":
        return None
    with contextlib.suppress(RuntimeError, IndexError, TypeError), keeping_global_state({device}):
        arguments = tree_map(copy, made.arguments)
        if wide and arguments.get("half_to_float"):
            arguments["half_to_float"] = False
        with torch.autocast(device.type, enabled=False), torch.no_grad():
            again = values.dense(tree_leaves(made.op(**arguments))[made.position])
        return again if again is not None and again.shape == made.result.shape else None
    return None
