"""One call's operands, as they lay in device memory."""

from dataclasses import dataclass, field
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.numerics.formats import FLOATS, as_integers


@dataclass(frozen=True)
class Source:
    """The whole tensor, as the kernel was given it. Strides and offset count elements."""

    shape: list[int]
    strides: list[int]
    storage_offset: int = 0
    address_mod_256: int = 0


@dataclass(frozen=True)
class Saved:
    """A tensor, or the part of it that was kept."""

    tensor: torch.Tensor
    role: str  # a `Role`, unless a later release wrote it
    axis: str | None = None  # what axis 0 counts: rows, keys or blocks
    first_row: int = 0
    head: int | None = None  # set if this is the only index of axis 1 that was kept
    source: Source | None = None
    masked: bool = False  # -inf is a mask here, not a fault

    def row_numbers(self) -> torch.Tensor:
        """List the kept rows' numbers in the whole tensor."""
        return torch.arange(len(self.tensor)) + self.first_row

    def held(self, rows: torch.Tensor) -> torch.Tensor:
        """Pick those of `rows` that were kept."""
        return rows[(rows >= self.first_row) & (rows < self.first_row + len(self.tensor))]

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """Copy these rows, which are numbered as in the call."""
        if len(self.held(rows)) < len(rows):
            raise UnavailableError("the snapshot does not hold all the rows that it needs")
        return as_integers(self.tensor)[rows - self.first_row].view(self.tensor.dtype)

    def aliases(self, other: "Saved") -> bool:
        return self.tensor.numel() > 0 and self.tensor.data_ptr() == other.tensor.data_ptr()


@dataclass(frozen=True)
class Snapshot:
    """The operands and arguments of one call.

    Rows are numbered as in the call, whatever part of them was kept. A method that is asked for
    something that is not here raises `UnavailableError`.
    """

    operation: str  # a name in the table of operations
    tensors: dict[str, Saved]
    scalars: dict[str, Any] = field(default_factory=dict)
    live_rows: int = 0  # the rest are padding
    bad_rows: list[int] = field(default_factory=list)
    row_base: int = 0  # the batch's row at which the call's rows start
    omitted: list[str] = field(default_factory=list)  # operands that could not be kept

    @property
    def outputs(self) -> dict[str, Saved]:
        return self.with_role(Role.OUTPUT)

    @property
    def working_dtype(self) -> torch.dtype:
        """The dtype that the kernel rounds its results to."""
        dtypes = (saved.tensor.dtype for saved in self.outputs.values())
        return next((dtype for dtype in dtypes if dtype in FLOATS), torch.float32)

    @property
    def bad_row_numbers(self) -> torch.Tensor:
        return torch.tensor(self.bad_rows, dtype=torch.int64)

    def with_role(self, role: Role) -> dict[str, Saved]:
        return {name: saved for name, saved in self.tensors.items() if saved.role == role}

    def operand(self, name: str) -> Saved:
        if name not in self.tensors:
            raise UnavailableError(f"the snapshot does not hold {name}")
        return self.tensors[name]

    def scalar(self, name: str) -> Any:
        if name not in self.scalars:
            raise UnavailableError(f"the snapshot does not hold {name}")
        return self.scalars[name]

    def optional_weight(self, name: str) -> torch.Tensor | None:
        """Return None if the call had no such weight. Raise if it had one that was not kept."""
        if name in self.tensors or {name, "the weights"} & set(self.omitted):
            return self.operand(name).tensor
        return None

    def rows_of(self, name: str, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self.operand(name).take(rows).to(dtype)

    def input_rows(self, name: str, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Like `rows_of`, but refuse an input that no longer holds the values that went in."""
        if name in self.tensors and self.is_overwritten(name):
            raise UnavailableError(f"the call ran in place, and overwrote its {name}")
        if self.operand(name).tensor.element_size() == 1:
            raise UnavailableError(
                f"{name} was quantised before the call, and its scale was not kept"
            )
        return self.rows_of(name, rows, dtype)

    def is_overwritten(self, name: str) -> bool:
        """Whether the op wrote its output over this operand, which then proves nothing."""
        return any(map(self.tensors[name].aliases, self.outputs.values()))

    def held_bad_rows(self) -> torch.Tensor:
        """List the bad rows whose output was kept."""
        rows = self.bad_row_numbers
        return self.tensors["output"].held(rows) if "output" in self.tensors else rows
