"""Forward hooks that make sites of any model's modules.

A scan at every module would cost too much at `standard`. So inside a decoder layer only the
attention and the MLP are scanned. Their inner modules' tensors ride along as unscanned operands,
which the device copies only on a hit, and the snapshot then shows the innermost one that failed.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.errors import log_failure
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, non_finite
from nanprobe.tracer import functions, modules
from nanprobe.tracer.site import Site

_Names = tuple[str, str, str]  # a module's path, and what its input and output ride along as
_Call = tuple[_Names, Tensor | None, Tensor]
_SUFFIXES = ("", ".1", ".2")  # of the first few tensors on each side of a call
_OUTPUTS, _INPUTS = ([f"{side}{each}" for each in _SUFFIXES] for side in ("output", "input"))
_RIDERS = layout.MAX_OPERANDS // 2 - 1  # each brings two tensors, and so does the probe's own call


class ModuleHooks:
    def __init__(self, model: nn.Module, level: str, device: torch.device) -> None:
        self.is_active = False
        self.elsewhere: set[str] = set()  # paths whose tensors were on another device
        self._device = device
        self._riding: list[_Call] = []
        self._handles: list[RemovableHandle] = []
        self._plan = list(modules.plan(model, level))
        self._by_path = {each.path: self._site(each) for each in self._plan}
        riders = [each for each in self._plan if not each.scanned]
        inner = [operand for each in riders for operand in _inner_operands(each.path)]
        tables = {masked: OperandTable([*_operands(masked), *inner]) for masked in (False, True)}
        for each in self._plan:
            self._by_path[each.path].operands = tables[each.may_mask]
        self._may_mask = {each.path for each in self._plan if each.may_mask}

    @property
    def sites(self) -> list[Site]:
        return list(self._by_path.values())

    def install(self) -> None:
        for each in self._plan:
            names = each.path, f"{each.path}:input", f"{each.path}:output"
            hook = functools.partial(self._observe, names, each.scanned)
            self._handles.append(each.module.register_forward_hook(hook, with_kwargs=True))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def end_step(self) -> None:
        self.is_active = False
        for names, _, output in self._riding:
            self._is_here(names, output)
        self._riding.clear()

    def _site(self, each: modules.Watched) -> Site:
        return Site(
            each.path,
            each.kind,
            type(each.module).__name__,
            "linear" if each.kind == "linear" else "module",
            OperandTable(()),
            scalars={"function": functions.describe(each.module)},
            weights=lambda _: _state(each.module),
            expects_poison=each.reads_cache,
            refine=functools.partial(self._innermost, each.path),
        )

    def _observe(
        self, names: _Names, scanned: bool, _: nn.Module, args: Any, kwargs: Any, result: Any
    ) -> None:
        """Each hook finds the CPU's caches cold, so a plain rider is only looked at later."""
        if not self.is_active:
            return
        is_plain = isinstance(result, Tensor) and len(args) == 1 and isinstance(args[0], Tensor)
        if is_plain and not (scanned or kwargs) and len(self._riding) < _RIDERS:
            self._riding.append((names, args[0], result))
            return
        try:
            self._note(names, scanned, (args, kwargs), result)
        except Exception:
            self._riding.clear()
            log_failure("a forward hook")

    def _note(self, names: _Names, scanned: bool, arguments: Any, result: Any) -> None:
        self._riding = riding = [call for call in self._riding if self._is_here(call[0], call[2])]
        # Riders come first in the room that a launch has, so they get one tensor a side.
        count = len(_SUFFIXES) if scanned and not riding else 1
        outputs = _floats(result, count, [])
        if not outputs or not self._is_here(names, outputs[0]):
            return
        inputs, device = _floats(arguments, count, []), self._device
        if not scanned and len(riding) < _RIDERS:
            riding.append((names, inputs[0] if inputs else None, outputs[0]))
            return
        tensors = {}
        for keys, found in ((_OUTPUTS, outputs), (_INPUTS, inputs)):
            for key, tensor in zip(keys, found, strict=False):
                if tensor.device == device:
                    tensors[key] = tensor
        for (_, input_key, output_key), given, output in riding:
            if output_key not in tensors:
                if given is not None and _is_float(given) and given.device == device:
                    tensors[input_key] = given
                tensors[output_key] = output
        riding.clear()
        self._by_path[names[0]].probe(tensors)

    def _is_here(self, names: _Names, output: Tensor) -> bool:
        if not _is_float(output):
            return False
        if output.device != self._device:
            self.elsewhere.add(names[0])
            return False
        return True

    def _innermost(self, path: str, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        """Operands keep the order in which their modules ran."""
        for name, saved in snapshot.with_role("inner").items():
            inner, _, side = name.rpartition(":")
            masked = inner in self._may_mask
            if side == "output" and (bad := non_finite(saved.tensor, allow_mask=masked)).any():
                tensors = {"output": dataclasses.replace(saved, role="output", masked=masked)}
                if given := snapshot.tensors.get(f"{inner}:input"):
                    if non_finite(given.tensor, allow_mask=masked).any():
                        break  # it is a victim of code that lies in no inner module
                    tensors["input"] = dataclasses.replace(given, role="input", masked=masked)
                rows = bad.reshape(len(bad), -1).any(1).nonzero()[:, 0] + saved.first_row
                site, live = self._by_path[inner], saved.first_row + len(bad)
                return site, Snapshot(site.operation, tensors, site.scalars, live, rows.tolist())
        omitted = [name for name in snapshot.omitted if ":" not in name]
        # Any of these may be an attention mask, or hold one.
        tensors = {
            name: dataclasses.replace(saved, masked=True) if "." in name else saved
            for name, saved in snapshot.tensors.items()
        }
        return self._by_path[path], dataclasses.replace(snapshot, tensors=tensors, omitted=omitted)


def _operands(masked: bool) -> list[Operand]:
    rule = layout.MASKED if masked else layout.FINITE
    return [
        Operand("output", "output", rule=rule),
        Operand("input", "input", rule=rule),
        *(Operand(f"output{suffix}", "output", rule=layout.MASKED) for suffix in _SUFFIXES[1:]),
        *(Operand(f"input{suffix}", "input", layout.WHOLE) for suffix in _SUFFIXES[1:]),
    ]


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    """Buffers count only where they are a norm's statistics. Others are often masks."""
    buffers = module.named_buffers(recurse=False)
    statistics = {name: each for name, each in buffers if name.startswith("running_")}
    return dict(module.named_parameters(recurse=False)) | statistics


def _inner_operands(path: str) -> list[Operand]:
    return [Operand(f"{path}:{side}", "inner") for side in ("input", "output")]


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and tensor.layout == torch.strided and not tensor.is_nested


def _floats(value: Any, count: int, found: list[Tensor]) -> list[Tensor]:
    """The first float tensors in a call's arguments or result. Masks are passed over."""
    if isinstance(value, Tensor):
        if _is_float(value):
            found.append(value)
    elif isinstance(value, (tuple, list)):
        for item in value:
            if len(_floats(item, count, found)) == count:
                break
    elif isinstance(value, (dict, Mapping)) or dataclasses.is_dataclass(value):
        named = value if isinstance(value, (dict, Mapping)) else getattr(value, "__dict__", {})
        for name, item in named.items():
            is_wanted = "mask" not in str(name) and name != "loss"  # a loss over no labels is NaN
            if is_wanted and len(_floats(item, count, found)) == count:
                break
    return found
