"""Chooses which of a model's modules are watched, and what kind of site each is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from nanprobe.tracer.site import layer_index

_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_FEED_FORWARD = re.compile(r"mlp|feed_?forward|ffn|moe", re.IGNORECASE)


@dataclass(frozen=True)
class Watched:
    path: str
    module: nn.Module
    kind: str
    scanned: bool  # if not, its tensors ride along with the next scan
    may_mask: bool  # -inf in its output is taken for a mask
    reads_cache: bool  # or holds a module that does, and is not watched


def plan(model: nn.Module, level: str) -> Iterator[Watched]:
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
        yield Watched(label, module, kind, scanned, _may_mask(name, module), reads_cache)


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


def _kind(name: str, module: nn.Module, is_block: bool) -> str:
    if type(module) is nn.Linear:
        return "linear"
    if is_block and _ATTENTION.search(name):
        return "attention"
    return "moe" if is_block and hasattr(module, "experts") else "module"


def _may_mask(name: str, module: nn.Module) -> bool:
    """Only arithmetic on a module's own parameters is sure not to build or pass on a mask."""
    has_parameters = next(module.parameters(recurse=False), None) is not None
    named_so = re.search("mask|bias", name + type(module).__name__, re.IGNORECASE)
    return not (has_parameters and _is_leaf(module)) or named_so is not None
