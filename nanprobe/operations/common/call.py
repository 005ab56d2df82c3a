"""A kernel's call as plain data, which either this process or a generated script can run."""

import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import as_integers
from nanprobe.numerics.strides import span, span_bytes
from nanprobe.operations.common import standalone
from nanprobe.operations.common.aliasing import buffers
from nanprobe.operations.common.kernels import launch_as_tuned
from nanprobe.operations.spec import Release

# Takes the operands and scalars by name. Gives outputs under the snapshot's names, rows first.
# A script gets its source, so it imports what it needs, and uses only torch and other functions.
Launch = Callable[..., dict[str, torch.Tensor]]
Noise = Callable[[int, int, torch.dtype], torch.Tensor]  # from a seed and a count; copied likewise
Scalar = bool | int | float | None
_ONLY_NAMES = re.compile(r'(?:[^"]|"[\w.:+-]*+")*+', re.ASCII)


@dataclass(frozen=True)
class Layout:
    """The last arguments of `standalone.place`."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    address_mod_256: int = 0


@dataclass(frozen=True)
class View:
    """An operand that lies in a buffer with others. The offset counts elements."""

    buffer: str
    offset: int
    shape: list[int]
    strides: list[int]


@dataclass(frozen=True)
class Builds:
    """Two ways to one kernel: vLLM's, and that of the kernel's own package.

    The launch gets one of the two functions as `build`. Replay takes vLLM's, as the server did.
    """

    vllm: Callable[..., Any]
    upstream: Callable[..., Any] | None = None
    package: str = ""  # which `upstream` imports
    part: str = "fork"  # what differs between the two
    why_only_vllm: str = ""  # if there is no `upstream`. It follows the word "because"


@dataclass
class Call:
    launch: Launch
    scalars: dict[str, Scalar]  # never text, since they become a script's source
    layouts: dict[str, Layout] = field(default_factory=dict)
    stored: dict[str, torch.Tensor] = field(default_factory=dict)
    is_bad: Callable[[torch.Tensor], torch.Tensor] = standalone.is_non_finite
    only_bad_rows: bool = False  # the other rows' operands may be incomplete
    computed_rows: range | None = None  # if the launch leaves the others as they were
    is_unordered: bool = False  # the kernel chooses the order of the output's second axis
    notes: list[str] = field(default_factory=list)  # how this differs from the recorded call
    title: str = ""  # if the kernel's name does not say what runs. It enters a script's text
    builds: Builds | None = None
    packages: tuple[str, ...] = ()  # if this call needs others than its kernel's
    views: dict[str, View] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """Count the operands' bytes on the device."""
        layouts = self.layouts.values()
        return sum(span(each.shape, each.strides) * each.dtype.itemsize for each in layouts)

    def add(self, name: str, value: Saved | torch.Tensor) -> None:
        saved = value if isinstance(value, Saved) else Saved(value, Role.INPUT)
        if not saved.tensor.numel():
            raise UnavailableError(f"{name} is empty")
        self.add_output(name, saved)
        self.stored[name] = span_bytes(saved.tensor)

    def add_saved(self, snapshot: Snapshot, *names: str) -> None:
        for name in names:
            self.add(name, snapshot.operand(name))

    def add_output(self, name: str, like: Saved) -> None:
        tensor = like.tensor
        self.layouts[name] = Layout(tensor.dtype, [*tensor.shape], [*tensor.stride()], _at(like))

    def add_scattered(
        self, name: str, kept: Saved, ids: list[int], read: Iterable[int], strides: list[int]
    ) -> None:
        """Put the entries of axis 0 at `ids`, among zeros that reach the last one to be `read`."""
        places, tensor = [*ids, *read], kept.tensor
        if len(ids) != len(tensor) or min([*places, *strides]) < 0:
            raise UnavailableError(f"the ids or strides of {name} do not fit it")
        shape = [max(places) + 1, *tensor.shape[1:]]
        self.layouts[name] = Layout(tensor.dtype, shape, strides, _at(kept))
        self.stored[name] = as_integers(tensor).contiguous()
        self.stored[f"{name}.ids"] = torch.tensor(ids, dtype=torch.int64)

    def share_memory(self) -> None:
        """Turn the operands that overlap into views of one buffer, as the server had them."""
        plain = (x for x in self.layouts if x in self.stored and f"{x}.ids" not in self.stored)
        for buffer in buffers({x: self.stored[x].view(self.layouts[x].dtype) for x in plain}):
            if len(buffer.offsets) < 2:
                continue
            first, flat = self.layouts[next(iter(buffer.offsets))], buffer.flat
            shared = "_and_".join(buffer.offsets)
            for name, offset in buffer.offsets.items():
                layout, _ = self.layouts.pop(name), self.stored.pop(name)
                self.views[name] = View(shared, offset, layout.shape, layout.strides)
            self.layouts[shared] = Layout(flat.dtype, [len(flat)], [1], first.address_mod_256)
            self.stored[shared] = span_bytes(flat)

    def run(self, device: torch.device) -> dict[str, torch.Tensor]:
        """Launch the kernel on fresh copies, since it may write over its operands."""
        placed = {
            name: standalone.place(self.stored, name, device, **vars(layout))
            for name, layout in self.layouts.items()
        }
        shared = {view.buffer for view in self.views.values()}
        operands: dict[str, Any] = {name: x for name, x in placed.items() if name not in shared}
        for name, view in self.views.items():
            operands[name] = placed[view.buffer][view.offset :].as_strided(view.shape, view.strides)
        if self.builds:
            operands["build"] = self.builds.vllm
        results: dict[str, torch.Tensor] = launch_as_tuned(
            self.launch, self.stored, operands | self.scalars
        )
        return results


def as_json(settings: Any) -> torch.Tensor:
    """Encode settings as bytes. Kernels are compiled from some, so any text must be a mere name."""
    text = json.dumps(settings)
    if not _ONLY_NAMES.fullmatch(text):
        raise UnavailableError("the kernel's settings hold text that is not a plain name")
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def real(snapshot: Snapshot, name: str, default: float | None = None) -> float:
    """Read a float scalar. It may be non-finite, since a bad scale may be the fault."""
    if default is not None and snapshot.scalars.get(name) is None:
        return default
    return float(snapshot.scalar(name))


def integer(snapshot: Snapshot, name: str, default: int | None = None) -> int:
    value: Any = snapshot.scalars.get(name)
    if value is None:
        value = snapshot.scalar(name) if default is None else default
    if type(value) is not int or not 0 <= value < 1 << 31:
        raise UnavailableError(f"{name} is not a plausible count")
    return value


def packed_strides(shape: Iterable[int]) -> list[int]:
    sizes = list(shape)
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def require_bounds(snapshot: Snapshot, name: str, rows: int) -> list[int]:
    """Read where each request's rows start, and refuse starts that lie outside the operands."""
    bounds: list[int] = snapshot.operand(name).tensor.tolist()
    if len(bounds) < 2 or bounds != sorted(bounds) or not 0 <= bounds[0] <= bounds[-1] <= rows:
        raise UnavailableError(f"{name} points outside its operand")
    return bounds


def _at(saved: Saved) -> int:
    address = saved.source.address_mod_256 % 256 if saved.source else 0
    return address - address % saved.tensor.element_size()


Prepare = Callable[[Snapshot, Release], Call]  # the release is the one that wrote the snapshot


@dataclass(frozen=True)
class Fork:
    """Another project's kernels, of which vLLM builds in a changed copy."""

    project: str
    pinned_in: str  # the file of vLLM's cmake/external_projects that has its commit


@dataclass(frozen=True)
class Kernel:
    """A real kernel that a snapshot can be run on. Its package is imported only at the launch."""

    name: str  # for --backend
    prepare: Prepare
    recorded_as: str | None = None  # a pattern that matches the record's backend
    packages: tuple[str, ...] = ("vllm",)
    find_device: Callable[[], torch.device | None] = standalone.find_device
    other_name: str | None = None
    fork: Fork | None = None
    why_only_vllm: str = ""  # for another project's kernel that a script cannot call without it
