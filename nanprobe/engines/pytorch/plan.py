"""Chooses which of a model's modules are watched, by its structure and not by their names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from nanprobe.operations.attention import ATTENTION
from nanprobe.operations.dense import LINEAR, MODULE
from nanprobe.operations.moe import MOE
from nanprobe.operations.spec import Kind

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # which are never called
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)


@dataclass(frozen=True, eq=False, slots=True)
class Watched:
    index: int  # of its site. The model itself is 0
    path: str
    name: str  # its path, or the model's class
    module: nn.Module
    kind: Kind
    is_scanned: bool  # if not, its tensors are only kept until the layer around it is scanned
    has_layers: bool
    is_leaf: bool
    is_weighted: bool  # a leaf with parameters, which neither takes a mask nor makes one
    watched_inside: int

    def encloses(self, other: "Watched") -> bool:
        return self.path in ancestors(other.path)


def plan(model: nn.Module, level: str) -> list[Watched]:
    """List the watched modules. A layer is an innermost element of a list that has children."""
    named = dict(model.named_modules())
    listed = {
        path
        for path, module in named.items()
        if path and not _is_leaf(module) and _takes_hooks(path, module)
        if isinstance(named.get(path.rpartition(".")[0]), (*_CONTAINERS, nn.Sequential))
    }
    around_layers = {ancestor for path in listed for ancestor in ancestors(path)}
    layers = listed - around_layers
    paths = [
        path
        for path, module in named.items()
        if not path or (_takes_hooks(path, module) and (level != "light" or "." not in path))
    ]
    inside = dict.fromkeys(paths, 0)
    for ancestor in (each for path in paths for each in ancestors(path) if each in inside):
        inside[ancestor] += 1
    return [
        Watched(
            index,
            path,
            path or type(model).__name__,
            module := named[path],
            _kind(path.rpartition(".")[2], module),
            is_scanned=level == "deep" or layers.isdisjoint(ancestors(path)),
            has_layers=path in around_layers,
            is_leaf=_is_leaf(module),
            is_weighted=_is_leaf(module) and any(True for _ in module.parameters()),
            watched_inside=inside[path],
        )
        for index, path in enumerate(paths)
    ]


def ancestors(path: str) -> Iterator[str]:
    """Yield the paths of the modules around one, down to the model's own, which is empty."""
    while path:
        yield (path := path.rpartition(".")[0])


def _takes_hooks(path: str, module: nn.Module) -> bool:
    # A parametrization runs whenever its weight is read, also outside any forward.
    is_skipped = isinstance(module, (*_CONTAINERS, torch.jit.ScriptModule))
    return not is_skipped and "parametrizations" not in path.split(".")


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _kind(name: str, module: nn.Module) -> Kind:
    """Choose how reports speak of a module. Its name counts here, and decides no cause."""
    if type(module) is nn.Linear:
        return LINEAR.kind
    if _is_leaf(module):
        return MODULE.kind
    if _ATTENTION.search(name):
        return ATTENTION.kind
    return MOE.kind if hasattr(module, "experts") else MODULE.kind
