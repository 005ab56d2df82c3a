"""Forward hooks that make sites of any model's modules.

A scan at every module would cost too much at `standard`. So inside a decoder layer only the
attention and the MLP are scanned. Their inner modules' tensors ride along as unscanned operands,
which the device copies only on a hit, and the snapshot then shows the innermost one that failed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.errors import log_failure
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, non_finite
from nanprobe.tracer import functions, modules
from nanprobe.tracer.site import Site

_Call = tuple[str, torch.Tensor | None, torch.Tensor]  # a module's path, input and output
_SUFFIXES = ("", ".1", ".2")  # of the first few tensors on each side of a call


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
            hook = functools.partial(self._observe, each.path, each.scanned)
            self._handles.append(each.module.register_forward_hook(hook, with_kwargs=True))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def end_step(self) -> None:
        self.is_active = False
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
        self, path: str, scanned: bool, _: nn.Module, args: Any, kwargs: Any, result: Any
    ) -> None:
        if not self.is_active:
            return
        try:
            # Riders come first in the room that a launch has, so they get one tensor a side.
            count = len(_SUFFIXES) if scanned and not self._riding else 1
            outputs = list(itertools.islice(_floats(result), count))
            if any(each.device != self._device for each in outputs[:1]):
                self.elsewhere.add(path)
            elif outputs:
                self._note(path, scanned, outputs, itertools.islice(_floats((args, kwargs)), count))
        except Exception:
            log_failure("a forward hook")

    def _note(
        self, path: str, scanned: bool, outputs: list[torch.Tensor], inputs: Iterable[torch.Tensor]
    ) -> None:
        tensors = {
            f"{side}{suffix}": tensor
            for side, found in (("output", outputs), ("input", inputs))
            for suffix, tensor in zip(_SUFFIXES, found, strict=False)
            if tensor.device == self._device
        }
        # Each call brings at most two tensors, and two places are the probe's own.
        if not scanned and 2 * len(self._riding) + 4 <= layout.MAX_OPERANDS:
            self._riding.append((path, tensors.get("input"), tensors["output"]))
            return
        inner: dict[str, torch.Tensor | None] = {}
        for inner_path, inner_input, inner_output in self._riding:
            inner.setdefault(f"{inner_path}:input", inner_input)
            inner.setdefault(f"{inner_path}:output", inner_output)
        self._riding.clear()
        self._by_path[path].probe(tensors | inner)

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


def _floats(value: Any) -> Iterator[torch.Tensor]:
    """The float tensors in a call's arguments or result, in order. Masks are passed over."""
    if isinstance(value, torch.Tensor):
        if value.dtype in FLOATS and value.layout == torch.strided and not value.is_nested:
            yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _floats(item)
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for name, item in named.items():
            if "mask" not in str(name) and name != "loss":  # a loss over no labels is NaN
                yield from _floats(item)
