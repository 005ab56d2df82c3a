"""Lists the weights that a model uses between two sites.

Modules are not registered in the order in which they run, so this goes by whole layers. That takes
in some weights from before the last clean site, but a bad one there would have spoilt that site.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import hidden_states
from nanprobe.engines.vllm.weights.check import dense_weights
from nanprobe.engines.vllm.weights.linears import unwrapped
from nanprobe.operations import kind_named
from nanprobe.tracer.site import Site, layer_index
from nanprobe.tracer.writer.weights import Weight

# A norm of any other name may run before the layer's mixer.
_NORM = re.compile(r"norm|(?:^|_)ln(?:_|$)")
_LATER = re.compile(r"post|final|ff|mlp|moe|feed|[2-9]$")


def weights_between(plan: Plan, clean: str | None, site: Site) -> Iterator[Weight]:
    # A client or a vision tower may have supplied the embeddings.
    is_optional = site.name == hidden_states.EMBEDDINGS_SITE
    for path, module in modules_between(plan, clean, site):
        for weight in _own_weights(path, module):
            yield replace(weight, may_be_bypassed=is_optional)


def modules_between(plan: Plan, clean: str | None, site: Site) -> Iterator[tuple[str, nn.Module]]:
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    first, last = _depth(clean), _depth(site.name)
    is_mixer = bool(kind_named(site.kind).part_of_layer)
    if site.model != "target":
        if plan.draft is None:
            return
        # A draft is small, and its output comes round to its input, so all of it is searched.
        plan, first, last, is_mixer = plan.draft, -math.inf, math.inf, False
    # A snapshot has the weights of these sites.
    blocks = tuple(f"{each.name}." for each in plan.sites if kind_named(each.kind).feeds_residual)
    listed = set()
    outside = -math.inf  # the depth of a module that lies in no layer
    for path, module in plan.modules(remove_duplicate=False):  # layers share one rotary table
        if (layer := layer_index(path)) is not None:
            outside = math.inf
        depth = outside if layer is None else layer
        is_elsewhere = f"{path}.".startswith(blocks) or hasattr(module, "local_num_experts")
        if not first <= depth <= last or is_elsewhere or isinstance(module, ParallelLMHead):
            continue
        if is_mixer and depth == last and _follows_mixer(path, module, site):
            continue
        if module not in listed:
            listed.add(module)
            yield path, module


def _depth(site: str | None) -> float:
    if site in (None, hidden_states.EMBEDDINGS_SITE):
        return -math.inf
    return math.inf if (layer := layer_index(site or "")) is None else layer


def _follows_mixer(path: str, module: nn.Module, mixer: Site) -> bool:
    """Whether a module of the same layer runs only after the mixer's kernel."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    own, other = (name.partition(f".{layer_index(name)}.")[2] for name in (path, mixer.name))
    part = own.partition(".")[0]
    is_beside = part != other.partition(".")[0]
    may_be_first = _NORM.search(part) and not _LATER.search(part)
    return (is_beside and not may_be_first) or isinstance(unwrapped(module), RowParallelLinear)


def _own_weights(path: str, module: nn.Module) -> Iterator[Weight]:
    weights = {each.name: each for each in dense_weights(path, module)}
    for name, tensor in module.named_buffers(path, recurse=False):
        weights.setdefault(name, Weight(name, tensor))
    yield from weights.values()
