"""One call's operands, as they lay in device memory."""

from dataclasses import dataclass, field
from typing import Any

import torch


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
    role: str  # output, input, cache, weight, index or inner
    axis: str | None = None  # what axis 0 counts: rows, keys or blocks
    first_row: int = 0
    head: int | None = None  # set if this is the only index of axis 1 that was kept
    source: Source | None = None
    masked: bool = False  # -inf is a mask here, not a fault

    def row_numbers(self) -> torch.Tensor:
        """The source's number for each row that was kept."""
        return torch.arange(len(self.tensor)) + self.first_row

    def held(self, rows: torch.Tensor) -> torch.Tensor:
        """Those of the source's `rows` that were kept."""
        return rows[(rows >= self.first_row) & (rows < self.first_row + len(self.tensor))]

    def aliases(self, other: "Saved") -> bool:
        return self.tensor.numel() > 0 and self.tensor.data_ptr() == other.tensor.data_ptr()


@dataclass(frozen=True)
class Snapshot:
    """Rows are numbered as in the call, whatever part of them was kept."""

    operation: str  # picks the reference from a fixed table
    tensors: dict[str, Saved]
    scalars: dict[str, Any] = field(default_factory=dict)
    live_rows: int = 0  # the rest are padding
    bad_rows: list[int] = field(default_factory=list)
    row_base: int = 0  # the batch's row at which the call's rows start
    omitted: list[str] = field(default_factory=list)  # operands that could not be kept

    def with_role(self, role: str) -> dict[str, Saved]:
        return {name: saved for name, saved in self.tensors.items() if saved.role == role}

    def is_overwritten(self, name: str) -> bool:
        """Whether the op wrote its output over this operand, which then proves nothing."""
        return any(map(self.tensors[name].aliases, self.with_role("output").values()))

    def held_bad_rows(self) -> torch.Tensor:
        """The bad rows whose output was kept."""
        rows = torch.tensor(self.bad_rows, dtype=torch.int64)
        return self.tensors["output"].held(rows) if "output" in self.tensors else rows
