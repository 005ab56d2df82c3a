"""Lists the modules whose weights a model uses between two sites.

Modules are not registered in the order in which they run, so this goes by whole layers. That takes
in some weights from before the last clean site, but a bad one there would have spoilt that site.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from nanprobe.engines.common.classes import is_a
from nanprobe.operations import kind_named
from nanprobe.tracer.site import Site, layer_index

EMBEDDINGS_SITE = "input_embeddings"
# A norm of any other name may run before the layer's mixer.
_NORM = re.compile(r"norm|(?:^|_)ln(?:_|$)")
_LATER = re.compile(r"post|final|ff|mlp|moe|feed|[2-9]$")


def modules_between(
    modules: Iterable[tuple[str, nn.Module]], sites: Sequence[Site], clean: str | None, site: Site
) -> Iterator[tuple[str, nn.Module]]:
    """`modules` has every path of a module that layers share, as they do a rotary table."""
    first, last = _depth(clean), _depth(site.name)
    is_mixer = bool(kind_named(site.kind).part_of_layer)
    if site.model != "target":
        # A draft is small, and its output comes round to its input, so all of it is searched.
        first, last, is_mixer = -math.inf, math.inf, False
    # A snapshot has the weights of these sites.
    blocks = tuple(f"{each.name}." for each in sites if kind_named(each.kind).feeds_residual)
    listed = set()
    outside = -math.inf  # the depth of a module that lies in no layer
    for path, module in modules:
        if (layer := layer_index(path)) is not None:
            outside = math.inf
        depth = outside if layer is None else layer
        is_elsewhere = f"{path}.".startswith(blocks) or hasattr(module, "local_num_experts")
        if not first <= depth <= last or is_elsewhere or is_a(module, "ParallelLMHead"):
            continue
        if is_mixer and depth == last and _follows_mixer(path, module, site):
            continue
        if module not in listed:
            listed.add(module)
            yield path, module


def _depth(site: str | None) -> float:
    if site in (None, EMBEDDINGS_SITE):
        return -math.inf
    return math.inf if (layer := layer_index(site or "")) is None else layer


def _follows_mixer(path: str, module: nn.Module, mixer: Site) -> bool:
    """Whether a module of the same layer runs only after the mixer's kernel."""
    own, other = (name.partition(f".{layer_index(name)}.")[2] for name in (path, mixer.name))
    part = own.partition(".")[0]
    is_beside = part != other.partition(".")[0]
    may_be_first = _NORM.search(part) and not _LATER.search(part)
    is_closing = is_a(getattr(module, "base_layer", module), "RowParallelLinear")
    return (is_beside and not may_be_first) or is_closing
