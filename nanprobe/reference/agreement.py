"""Whether a kernel's finite output is as near to the reference as rounding explains.

docs/reference/references.md gives the measurements behind the tolerances.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanprobe import reference
from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import operation_of
from nanprobe.operations.common.reference import Stages, fitting
from nanprobe.operations.spec import Columns

# From the finest to the coarsest. A call has the tolerance of the coarsest format in it.
TOLERANCES = {
    "fp32": 0.005,
    "fp16": 0.01,
    "bf16": 0.04,
    "INT4": 0.04,
    "FP8": 0.15,
    "NVFP4": 0.25,
    # A fused norm reads the residual before it is rounded, so the quantiser's input is not known.
    "NVFP4 after a norm": 0.5,
}
ROWS = 256  # at a time

_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_LAYOUTS = {"fp8": "FP8", "nvfp4": "NVFP4", "int4": "INT4"}
# A head that attends to a sink gives almost 0, and its rounding is large beside that.
_QUIET = 0.25  # of the row's typical head: no head counts as smaller


@dataclass(frozen=True)
class Agreement:
    """The result of a comparison. The error and its context are those of the worst vector."""

    error: float  # the norm of the difference over the norm of the reference
    tolerance: float
    format: str
    where: str  # such as "output, row 3, head 1"
    rows_compared: int
    rows_beyond: list[int]

    @property
    def agrees(self) -> bool:
        return not self.rows_beyond


def measure(snapshot: Snapshot, rows: Tensor | list[int]) -> Agreement:
    """Compare these rows with the reference. Raise `UnavailableError` if none can be compared."""
    found = reference.reach(snapshot, torch.as_tensor(rows, dtype=torch.int64))
    if not len(found.exact):
        raise UnavailableError(found.why)
    tally = Tally(snapshot)
    for some in found.exact.split(ROWS):
        tally.add(reference.evaluate(snapshot, some), some)
    if (agreement := tally.agreement()) is None:
        raise UnavailableError("each row is non-finite, or has a near-tie in its choice of experts")
    return agreement


class Tally:
    """Adds up errors batch by batch, for a caller that runs the reference itself."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._worst: tuple[float, str, str] | None = None
        self._compared: set[int] = set()
        self._beyond: set[int] = set()
        self._squared_error = self._squared_size = 0.0

    def add(self, stages: Stages, rows: Tensor, wanted: Tensor | None = None) -> None:
        """Compare these rows, or only those of them that are `wanted`."""
        snapshot = self._snapshot
        near_ties = reference.reference_for(snapshot).near_ties
        is_wanted = torch.isin(rows, rows if wanted is None else wanted)
        with fitting():
            for name, expected, recorded, has_values in reference.pairs(snapshot, stages, rows):
                form = format_of(snapshot, name)
                errors = _errors(snapshot, name, expected, recorded)
                is_beyond, counts = errors.amax(1) > TOLERANCES[form], is_wanted & has_values
                if near_ties and name == "output" and is_beyond.any():
                    counts = counts & ~(is_beyond & near_ties(snapshot, rows))
                if name == "output":
                    self._squared_error += float((recorded - expected)[counts].square().sum())
                    self._squared_size += float(expected[counts].square().sum())
                if name == "output" or "output" not in snapshot.tensors:
                    self._compared.update(rows[counts].tolist())
                self._beyond.update(rows[counts & is_beyond].tolist())
                if counts.any():
                    self._note_worst(name, form, errors[counts], rows[counts])

    def agreement(self) -> Agreement | None:
        if self._worst is None or not (self._compared or self._beyond):
            return None
        error, form, where = self._worst
        beyond = sorted(self._beyond)
        return Agreement(error, TOLERANCES[form], form, where, len(self._compared), beyond)

    def overall_error(self) -> float | None:
        """Give the error of the whole output at once, in which one wrong row is averaged away."""
        ratio = self._squared_error / self._squared_size if self._squared_size else torch.inf
        return ratio**0.5 if ratio < torch.inf else None

    def _note_worst(self, name: str, form: str, errors: Tensor, rows: Tensor) -> None:
        error = float(errors.max())
        (row, part) = divmod(int(errors.argmax()), errors.shape[1])
        if self._worst and error / TOLERANCES[form] <= self._worst[0] / TOLERANCES[self._worst[1]]:
            return
        where, head = f"{name}, row {int(rows[row])}", self._snapshot.tensors[name].head
        if operation_of(self._snapshot).columns is Columns.HEADS:
            where += f", head {part if head is None else head}"
        self._worst = error, form, where


def format_of(snapshot: Snapshot, result: str = "output") -> str:
    """Name the least precise format that the kernel rounds to on its way to this result."""
    found = {"fp32"}
    for saved in snapshot.tensors.values():
        if saved.role in (Role.OUTPUT, Role.INPUT, Role.CACHE):
            is_narrow = saved.tensor.element_size() == 1
            found.add("FP8" if is_narrow else _DTYPES.get(saved.tensor.dtype, "fp32"))
    for name, layout in snapshot.scalars.items():
        is_own = name.startswith("shared_experts.") == (result == "shared_output")
        if name.rpartition(".")[2] == "layout" and is_own:
            family = str(layout).partition(".")[0]
            # What counts is how the activations are rounded, whatever the weights' format.
            is_weight_only = str(layout).endswith((".marlin", ".humming"))
            if family == "mxfp4" and snapshot.scalars.get("activation_scale") != "none":
                family = "fp8"
            elif family == "mxfp4" or is_weight_only:
                family = "int4"
            found.add(_LAYOUTS.get(family, "fp32"))
    if snapshot.scalars.get("has_8_bit_activations"):
        found.add("FP8")
    if "NVFP4" in found and snapshot.scalars.get("input_is") == "residual":
        found.add("NVFP4 after a norm")
    return max(found, key=list(TOLERANCES).index)


def sizes_of(snapshot: Snapshot, name: str, expected: Tensor) -> Tensor:
    """Give what each vector's error is relative to, as [rows, vectors]. An LSE is one each."""
    if operation_of(snapshot).operand(name).is_lse:
        return expected.abs().clamp(min=1)
    shape = len(expected), -1, expected.shape[-1] if expected.dim() > 1 else 1
    sizes = expected.reshape(shape).square().mean(2).sqrt()
    floor = _QUIET * sizes.square().mean(1, keepdim=True).sqrt()
    # Below this, the dtype's own steps stop shrinking with the values.
    smallest = torch.finfo(snapshot.working_dtype).smallest_normal
    return torch.maximum(sizes, floor).clamp(min=smallest)


def _errors(snapshot: Snapshot, name: str, expected: Tensor, recorded: Tensor) -> Tensor:
    """Compute the relative error of each vector along the last axis, as [rows, vectors]."""
    sizes = sizes_of(snapshot, name, expected)
    differences = (recorded - expected).reshape(*sizes.shape, -1).square().mean(2).sqrt()
    return (differences / sizes).nan_to_num()
