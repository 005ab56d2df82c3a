"""Chooses which of a model's modules are watched, and probes them from forward hooks."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nanprobe.device import layout
from nanprobe.device.operands import OperandTable
from nanprobe.engines.common import formulas
from nanprobe.errors import log_failure
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, non_finite
from nanprobe.operations.attention import ATTENTION
from nanprobe.operations.dense import LINEAR, MODULE
from nanprobe.operations.moe import MOE
from nanprobe.operations.spec import Keep, Kind, Operand, Scan
from nanprobe.tracer.site import Site, layer_index
from nanprobe.tracer.step import StepBatch

_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_FEED_FORWARD = re.compile(r"mlp|feed_?forward|ffn|moe", re.IGNORECASE)
_Names = tuple[str, str, str]  # a module's path, and what its input and output ride along as
_Call = tuple[_Names, Tensor | None, Tensor]
_SUFFIXES = ("", ".1", ".2")  # of the first few tensors on each side of a call
_OUTPUTS, _INPUTS = ([f"{side}{each}" for each in _SUFFIXES] for side in ("output", "input"))
_RIDERS = layout.MAX_OPERANDS // 2 - 1  # each brings two tensors, and so does the probe's own call


@dataclass(frozen=True)
class _Watched:
    path: str
    module: nn.Module
    kind: Kind
    scanned: bool  # if not, its tensors ride along with the next scan
    may_mask: bool  # -inf in its output is taken for a mask
    reads_cache: bool  # or holds a module that does, and is not watched


def _watched_modules(model: nn.Module, level: str) -> Iterator[_Watched]:
    named = dict(model.named_modules())
    blocks = {path for path, module in named.items() if _is_block(path, module)}
    # A layer is understood if it has both an attention and a feed-forward block.
    parents = [path.rpartition(".")[0] for path in blocks]
    layers = {parent for parent in parents if parents.count(parent) >= 2}
    around_layers = {ancestor for layer in layers for ancestor in _ancestors(layer)}
    for path, module in named.items():
        parent, _, name = path.rpartition(".")
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or (level == "light" and parent):
            continue
        if level == "standard" and (path in layers or path in around_layers):
            continue  # what it returns is scanned as the next site's input
        in_layer = any(ancestor in layers for ancestor in _ancestors(path))
        scanned = level == "deep" or not in_layer or (path in blocks and parent in layers)
        kind = _kind(name, module, path in blocks)
        reads_cache = level == "light" or _ATTENTION.search(name) is not None
        label = path or type(model).__name__
        yield _Watched(label, module, kind, scanned, _may_mask(name, module), reads_cache)


def _is_block(path: str, module: nn.Module) -> bool:
    parent, _, name = path.rpartition(".")
    is_layer = layer_index(parent) is not None and parent[-1].isdigit()
    is_named = _ATTENTION.search(name) or _FEED_FORWARD.search(name)
    return bool(is_layer and is_named and not _is_leaf(module))


def _ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition(".")[0]:
        yield path


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _kind(name: str, module: nn.Module, is_block: bool) -> Kind:
    if type(module) is nn.Linear:
        return LINEAR.kind
    if is_block and _ATTENTION.search(name):
        return ATTENTION.kind
    return MOE.kind if is_block and hasattr(module, "experts") else MODULE.kind


def _may_mask(name: str, module: nn.Module) -> bool:
    """Whether -inf here may be a mask. Only a leaf module with parameters is sure to have none."""
    has_parameters = next(module.parameters(recurse=False), None) is not None
    named_so = re.search("mask|bias", name + type(module).__name__, re.IGNORECASE)
    return not (has_parameters and _is_leaf(module)) or named_so is not None


class ModuleHooks:
    def __init__(self, model: nn.Module, level: str, device: torch.device) -> None:
        self.is_active = False
        self.elsewhere: set[str] = set()  # paths whose tensors were on another device
        self._device = device
        self._riding: list[_Call] = []
        self._handles: list[RemovableHandle] = []
        self._plan = list(_watched_modules(model, level))
        riders = [each for each in self._plan if not each.scanned]
        inner = [operand for each in riders for operand in _inner_operands(each.path)]
        tables = {masked: OperandTable([*_operands(masked), *inner]) for masked in (False, True)}
        self._by_path = {each.path: self._site(each, tables[each.may_mask]) for each in self._plan}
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

    def _site(self, each: _Watched, operands: OperandTable) -> Site:
        return Site(
            each.path,
            LINEAR if each.kind is LINEAR.kind else MODULE,
            type(each.module).__name__,
            kind=each.kind.name,
            operands=operands,
            scalars={"function": formulas.describe(each.module)},
            weights=lambda _: _state(each.module),
            step_scalars=_note_cache if each.reads_cache else None,
            expects_poison=each.reads_cache,
            refine=self._innermost,
        )

    def _observe(
        self, names: _Names, scanned: bool, _: nn.Module, args: Any, kwargs: Any, result: Any
    ) -> None:
        """The forward hook. For speed, an unscanned module's tensors are only queued here."""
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


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    """List a module's weights. Buffers are often masks, so only a norm's statistics count."""
    buffers = module.named_buffers(recurse=False)
    statistics = {name: each for name, each in buffers if name.startswith("running_")}
    return dict(module.named_parameters(recurse=False)) | statistics


def _inner_operands(path: str) -> list[Operand]:
    return [Operand(f"{path}:{side}", Role.INNER) for side in ("input", "output")]


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and tensor.layout == torch.strided and not tensor.is_nested


def _floats(value: Any, count: int, found: list[Tensor]) -> list[Tensor]:
    """Collect the first float tensors in a call's arguments or result, skipping masks."""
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
