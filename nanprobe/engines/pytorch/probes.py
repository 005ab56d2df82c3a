"""Probes for code that torch.compile traces, where no hook can look at a value.

They are a server's: one launch scans a call on the device, and copies it to the arena if it is
bad. Eager code uses them only for a capture or an audit of a healthy call.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nanprobe.device import layout
from nanprobe.device.operands import OperandTable
from nanprobe.engines.common import formulas
from nanprobe.engines.pytorch.plan import Watched
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, non_finite
from nanprobe.operations.attention import ATTENTION
from nanprobe.operations.dense import LINEAR, MODULE
from nanprobe.operations.spec import Keep, Operand, Scan
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch

_SUFFIXES = ("", ".1", ".2")  # of the first few tensors on each side of a call
_OUTPUTS, _INPUTS = ([f"{side}{each}" for each in _SUFFIXES] for side in ("output", "input"))
_RIDERS = layout.MAX_OPERANDS // 2 - 1  # each brings two tensors, and so does the probe's own call


class Probes:
    def __init__(self, plan: Sequence[Watched], level: str, device: torch.device) -> None:
        self.has_run = False  # in this step
        self.elsewhere: set[str] = set()  # modules whose tensors were on another device
        self._device = device
        self._riding: list[tuple[str, Tensor | None, Tensor]] = []
        inner = [x for each in plan if _rides(each) for x in _inner_operands(each.name)]
        tables = {masked: OperandTable([*_operands(masked), *inner]) for masked in (False, True)}
        self.sites = [self._site(each, tables[not each.is_weighted], level) for each in plan]
        self._by_path = {site.name: site for site in self.sites}
        self._may_mask = {each.name for each in plan if not each.is_weighted}

    def end_step(self) -> None:
        self.has_run = False
        self._riding.clear()

    def _site(self, each: Watched, operands: OperandTable, level: str) -> Site:
        reads_cache = level == "light" or each.kind is ATTENTION.kind
        return Site(
            each.name,
            LINEAR if each.kind is LINEAR.kind else MODULE,
            type(each.module).__name__,
            kind=each.kind.name,
            operands=operands,
            scalars={"function": formulas.describe(each.module)},
            weights=functools.partial(_state, each.module),
            step_scalars=_note_cache if reads_cache else None,
            expects_poison=reads_cache,
            refine=self._innermost,
        )

    def observe(self, watched: Watched, args: Any, kwargs: Any, result: Any) -> None:
        """Probe a call. To save launches, a leaf's tensors ride along with the next probe."""
        self.has_run = True
        if not _rides(watched) or len(self._riding) == _RIDERS:
            self.probe(watched, args, kwargs, result)
        elif (outputs := _floats(result, 1, [])) and outputs[0].device == self._device:
            inputs = [x for x in _floats((args, kwargs), 1, []) if x.device == self._device]
            self._riding.append((watched.name, inputs[0] if inputs else None, outputs[0]))

    def probe(self, watched: Watched, args: Any, kwargs: Any, result: Any) -> None:
        # Riders come first in the room that a launch has, so they get one tensor a side.
        count = 1 if self._riding else len(_SUFFIXES)
        if not (outputs := _floats(result, count, [])):
            return
        if outputs[0].device != self._device:
            self.elsewhere.add(watched.name)
            return
        tensors = {}
        for keys, found in ((_OUTPUTS, outputs), (_INPUTS, _floats((args, kwargs), count, []))):
            for key, tensor in zip(keys, found, strict=False):
                if tensor.device == self._device:
                    tensors[key] = tensor
        for name, given, output in self._riding:
            if f"{name}:output" not in tensors:
                if given is not None:
                    tensors[f"{name}:input"] = given
                tensors[f"{name}:output"] = output
        self._riding.clear()
        self.sites[watched.index].probe(tensors)

    def _innermost(self, outer: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        """Blame the first inner module that went bad. Operands are in the order that they ran."""
        for name, saved in snapshot.with_role(Role.INNER).items():
            inner, _, side = name.rpartition(":")
            masked = inner in self._may_mask
            if side == "output" and (bad := non_finite(saved.tensor, allow_mask=masked)).any():
                tensors = {"output": dataclasses.replace(saved, role=Role.OUTPUT, masked=masked)}
                if given := snapshot.tensors.get(f"{inner}:input"):
                    if non_finite(given.tensor, allow_mask=masked).any():
                        break  # it is a victim of code that lies in no inner module
                    tensors["input"] = dataclasses.replace(given, role=Role.INPUT, masked=masked)
                rows = bad.reshape(len(bad), -1).any(1).nonzero()[:, 0] + saved.first_row
                site, live = self._by_path[inner], saved.first_row + len(bad)
                return site, Snapshot(
                    site.operation.name, tensors, site.scalars, live, rows.tolist()
                )
        omitted = [name for name in snapshot.omitted if ":" not in name]
        if snapshot.scalars.get("reads_cache"):
            omitted.append("the KV cache")
        # Any of these may be an attention mask, or hold one.
        tensors = {
            name: dataclasses.replace(saved, masked=True) if "." in name else saved
            for name, saved in snapshot.tensors.items()
        }
        return outer, dataclasses.replace(snapshot, tensors=tensors, omitted=omitted)


def _operands(masked: bool) -> list[Operand]:
    scan = Scan.MASKED if masked else Scan.FINITE
    return [
        Operand("output", Role.OUTPUT, scan=scan),
        Operand("input", Role.INPUT, scan=scan),
        *(Operand(f"output{suffix}", Role.OUTPUT, scan=Scan.MASKED) for suffix in _SUFFIXES[1:]),
        *(Operand(f"input{suffix}", Role.INPUT, Keep.WHOLE) for suffix in _SUFFIXES[1:]),
    ]


def _note_cache(batch: StepBatch) -> dict[str, Any]:
    return {"reads_cache": True} if (batch.kv_lens > batch.query_lens).any() else {}


def _state(module: nn.Module, _: Snapshot) -> dict[str, torch.Tensor]:
    """List a module's weights. Buffers are often masks, so only a norm's statistics count."""
    buffers = module.named_buffers(recurse=False)
    statistics = {name: each for name, each in buffers if name.startswith("running_")}
    return dict(module.named_parameters(recurse=False)) | statistics


def _inner_operands(path: str) -> list[Operand]:
    return [Operand(f"{path}:{side}", Role.INNER) for side in ("input", "output")]


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and tensor.layout == torch.strided and not tensor.is_nested


def _rides(watched: Watched) -> bool:
    return watched.is_leaf and not watched.is_scanned


def _floats(value: Any, count: int, found: list[Tensor]) -> list[Tensor]:
    """Collect the first float tensors in a call's arguments or result, in ways Dynamo can trace."""
    items: Any = ()
    if isinstance(value, Tensor):
        if _is_float(value):
            found.append(value)
    elif isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, (dict, Mapping)):
        items = value.values()
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, each.name) for each in dataclasses.fields(value)]
    for item in items:
        if len(_floats(item, count, found)) == count:
            break
    return found
