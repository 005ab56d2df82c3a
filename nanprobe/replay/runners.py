"""Answers whether a snapshot fails, by running either the real kernel or the reference on it."""

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Protocol

import torch

from nanprobe import reference
from nanprobe.engines.profile import recorded_versions, release_of
from nanprobe.errors import NanprobeError, UnavailableError
from nanprobe.incident import Cause
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import operation_of
from nanprobe.operations.common.call import Call, Kernel, as_json
from nanprobe.operations.common.reference import fitting
from nanprobe.operations.common.rows import cut, gather, holding, is_whole, parts_of, restored
from nanprobe.reference import agreement

Progress = Callable[[int, int], None]  # is given the work done, and the work in all
JUDGED_ROWS = 64  # by the reference, which would take minutes over a whole prefill
_LEAST_FREE = 0.25  # of a GPU's memory; with less, a server is probably using it
_SCRATCH_BYTES = 1 << 30  # left for the kernel's own use
_HOST_BYTES = 4 << 30
_KERNELS_OWN = ("output", "lse")
_FLASHINFER = "flashinfer-python"


@dataclass
class Outcome:
    runs: int = 0
    failures: int = 0
    bad_rows: list[int] = field(default_factory=list)  # in the first run that failed
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)  # of that run
    notes: list[str] = field(default_factory=list)


class Runner(Protocol):
    name: str  # native or reference

    def run(self, snapshot: Snapshot) -> Outcome:
        """Run the snapshot, or raise `UnavailableError`."""


@dataclass(frozen=True)
class Baseline:
    """A runner on which the unchanged snapshot fails."""

    runner: Runner
    snapshot: Snapshot
    outcome: Outcome


class ReferenceRunner:
    """Runs the reference. It fails if a bad row is non-finite or beyond the kernel's dtype."""

    name = "reference"

    def run(self, snapshot: Snapshot) -> Outcome:
        dtype = torch.float64 if snapshot.working_dtype == torch.float64 else torch.float32

        def fails(rows: torch.Tensor) -> bool:
            stages = reference.evaluate(snapshot, rows, dtype)
            overflows = reference.first_beyond_range(snapshot, stages) is not None
            return overflows or not reference.are_finite(snapshot, stages)

        bad = snapshot.bad_row_numbers
        rows = reference.reach(snapshot, bad).rows[:JUDGED_ROWS]
        if not fails(rows):
            return Outcome(runs=1)
        while len(rows) > 1:
            first, second = rows.tensor_split(2)
            rows = first if fails(first) else second
        return Outcome(runs=1, failures=1, bad_rows=rows.tolist())


class CrashError(UnavailableError):
    """The kernel raised. That is neither a pass nor the fault that was recorded."""


class KernelRunner:
    name = "native"

    def __init__(
        self, kernel: Kernel, record: Record, repeat: int, progress: Progress | None
    ) -> None:
        self._kernel, self._record = kernel, record
        self._repeat, self._progress = repeat, progress

    def run(self, snapshot: Snapshot) -> Outcome:
        device, room = self.find_device()
        call, watched = self._prepare_within(snapshot, room)
        outcome = Outcome(runs=self._repeat, notes=call.notes)
        for done in range(self._repeat):
            if self._progress:
                self._progress(done, self._repeat)
            outputs = self._launch(call, device, snapshot)
            with fitting("kernel's results"):
                found = torch.stack([call.is_bad(each)[watched] for each in outputs.values()])
            bad = watched[found.any(0)].tolist() or self._disagreeing(snapshot, outputs, watched)
            if bad and not outcome.failures:
                outcome.bad_rows, outcome.outputs = bad, outputs
            outcome.failures += bool(bad)
        return outcome

    def find_device(self) -> tuple[torch.device, int]:
        """Find a device, and the bytes that operands may take on it. This imports no kernel."""
        name = self._kernel.name
        for package in self._kernel.packages:
            if not _is_installed(package):
                raise UnavailableError(f"{name} needs {package}, which is not installed")
        if (device := self._kernel.find_device()) is None:
            raise UnavailableError(f"{name} needs a GPU, and torch finds none")
        module = torch.get_device_module(device)
        if not hasattr(module, "mem_get_info"):
            return device, _HOST_BYTES
        try:
            module.empty_cache()
            free, total = module.mem_get_info()
        except RuntimeError as error:  # as after an illegal access, which ruins the context
            raise UnavailableError(f"the GPU does not answer ({_summary(error)})") from error
        if free < total * _LEAST_FREE:
            raise UnavailableError(
                "the GPU's memory is in use, and a replay could hurt a server. Choose an idle GPU "
                "with CUDA_VISIBLE_DEVICES"
            )
        return device, free - _SCRATCH_BYTES

    def _prepare_within(self, snapshot: Snapshot, room: int) -> tuple[Call, torch.Tensor]:
        """Prepare a call that fits in `room`, moving KV blocks to low ids if need be."""
        call, watched = prepare(self._kernel, self._record, snapshot)
        if call.size <= room:
            return call, watched
        wanted = f"{call.size / 2**30:,.1f} GiB"
        with fitting():
            moved = operation_of(snapshot).replay.compact(snapshot, self._record)
        call, watched = prepare(self._kernel, self._record, moved or snapshot)
        if call.size > room:
            raise UnavailableError(f"the operands need {wanted}, which the device lacks")
        call.notes.append(f"The blocks were moved to low ids, since their own need {wanted}.")
        return call, watched

    def _launch(self, call: Call, device: torch.device, like: Snapshot) -> dict[str, torch.Tensor]:
        try:
            with _stdout_to_stderr(), torch.no_grad():
                results = call.run(device)
                # The copy waits for the kernel, so its errors surface here.
                return {name: results[name].cpu() for name in results if name in like.tensors}
        except ImportError as error:
            raise UnavailableError(f"{self._kernel.name} cannot be imported ({error})") from error
        except (Exception, SystemExit) as error:
            raise CrashError(f"{self._kernel.name} raised {_summary(error)}") from error

    def _disagreeing(
        self, snapshot: Snapshot, outputs: dict[str, torch.Tensor], watched: torch.Tensor
    ) -> list[int]:
        """Find the rows that disagree with the reference, for a call whose output was finite."""
        if self._record.cause not in (Cause.MISMATCH, Cause.MANUAL):
            return []
        try:
            chosen = _compared_rows(snapshot, watched)
            return agreement.measure(with_outputs(snapshot, outputs), chosen).rows_beyond
        except UnavailableError:
            if self._record.cause == Cause.MISMATCH:
                raise
            return []


def at_full_size(record: Record, snapshot: Snapshot) -> tuple[Snapshot, list[str]]:
    """Restore a partial snapshot as far as possible, and say how it differs from the real call."""
    with fitting():
        if is_whole(snapshot):
            return snapshot, []
        if (whole := restored(snapshot)) is not None:
            return whole, ["Zeros stand for rows that were not kept, and copies for heads."]
        parts = parts_of(record, snapshot)
        note = "The call is too large to rebuild, so only the part that was kept is run."
        return cut(snapshot, parts, range(0)), [note]


def prepare(kernel: Kernel, record: Record, snapshot: Snapshot) -> tuple[Call, torch.Tensor]:
    """Build the call, and list the rows to judge: the bad ones, and the live sound ones."""
    with fitting():
        call = kernel.prepare(snapshot, release_of(record))
        call.share_memory()
        if "flashinfer" in kernel.packages and "tactics" in snapshot.scalars:
            _add_tactics(call, record, snapshot)
        output, bad = snapshot.operand("output"), snapshot.held_bad_rows()
        outputs = snapshot.outputs.items()
        spoilt = [name for name, each in outputs if len(bad) and call.is_bad(each.take(bad)).any()]
        if spoilt and set(spoilt).isdisjoint([*_KERNELS_OWN, *call.layouts]):
            # A clean run would clear nothing.
            raise UnavailableError(f"the fault is in {spoilt[0]}, which another kernel wrote")
        if call.only_bad_rows and len(bad):
            return call, bad
        live = output.row_numbers()[: snapshot.live_rows]
        # A row that an earlier site had spoilt proves nothing here.
        return call, live[~call.is_bad(output.tensor[: len(live)]) | torch.isin(live, bad)]


def _add_tactics(call: Call, record: Record, snapshot: Snapshot) -> None:
    version = recorded_versions(record).get(_FLASHINFER)
    call.stored["tactics"] = as_json({"version": version, "choices": snapshot.scalars["tactics"]})
    with contextlib.suppress(metadata.PackageNotFoundError):  # a script is written without it
        if version != metadata.version(_FLASHINFER):
            call.notes.append("The server's tactics fit only its own FlashInfer, and are not used.")


def _compared_rows(snapshot: Snapshot, watched: torch.Tensor) -> torch.Tensor:
    bad = snapshot.held_bad_rows()
    return bad[:JUDGED_ROWS] if len(bad) else watched[-JUDGED_ROWS:]


def with_outputs(snapshot: Snapshot, outputs: dict[str, torch.Tensor]) -> Snapshot:
    """Replace the recorded outputs with a kernel's results, in the recorded layout."""
    tensors = dict(snapshot.tensors)
    for name, result in outputs.items():
        old = tensors[name].tensor
        if old.shape[1:] == result.shape[1:]:
            result = gather(old, torch.arange(len(old))).copy_(result[: len(old)])
        tensors[name] = holding(tensors[name], result)
    scalars = {name: each for name, each in snapshot.scalars.items() if name != "lse_base"}
    return replace(
        snapshot, tensors=tensors, scalars=scalars if "lse" in outputs else snapshot.scalars
    )


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".: ")


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    return importlib.util.find_spec(package) is not None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout, where the logs of vLLM and some C++ would spoil the JSON."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def recorded_kernel(record: Record, snapshot: Snapshot) -> Kernel:
    for kernel in operation_of(snapshot).replay.kernels:
        if kernel.recorded_as and re.match(kernel.recorded_as, record.origin.backend[:200]):
            return kernel
    raise UnavailableError(f"replay cannot call {record.origin.backend}")


def named_kernel(name: str, snapshot: Snapshot) -> Kernel:
    kernels = operation_of(snapshot).replay.kernels
    for kernel in kernels:
        if name.upper() in (kernel.name, kernel.other_name):
            return kernel
    choices = ", ".join(kernel.name for kernel in kernels)
    fix = f"Choose from {choices}" if kernels else "It has none: leave --backend out"
    raise NanprobeError(f"{name} is not a backend for the operation {snapshot.operation}. {fix}.")
