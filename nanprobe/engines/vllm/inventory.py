"""What a model is made of, found by its structure and never by a model's or a class's name.

Whatever is here and has no site is listed as unwatched, so a layer that nanprobe has never heard
of cannot pass in silence.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import moe
from nanprobe.engines.vllm.weights import linears
from nanprobe.operations.dense import BLOCKS


@dataclass(frozen=True)
class Block:
    """A part of a decoder layer: a mixer, a feed-forward, or an MLP inside one of those."""

    path: str
    module: nn.Module
    decoder_layer: nn.Module | None  # None if it lies deeper, or if several layers share it
    cores: frozenset[nn.Module] = frozenset()  # the layers in it with a cache, a state or experts

    @property
    def is_mixer(self) -> bool:
        return any(map(_mixes, self.cores))


def list_gaps(plan: Plan) -> None:
    """List every layer that has no site as unwatched. Call it after all sites are added."""
    known = {site.group or site.name for site in plan.sites} | {gap.site for gap in plan.gaps}
    whole = [site.name for site in plan.sites if site.operation in BLOCKS]
    paths = {module: path for path, module in plan.modules()}
    for layer in _registered(plan).values():
        if not (path := paths.get(layer)) or path in known:
            continue
        if "indexer" in path.split("."):  # its result is integers, so its block's site is no help
            plan.skip(path, "a NaN in an indexer picks wrong keys, and shows in no output")
        elif not _is_inside(path, whole):
            plan.skip(path, f"there is no site for a {type(layer).__name__}")
    if not any(_decoder_layers(plan)):
        plan.skip("the dense layers", "this model keeps its layers in no list")
    for block in dense_blocks(plan):
        has_site = any(_is_inside(name, [block.path]) for name in known)
        if not (has_site or _is_inside(block.path, whole)):
            plan.skip(block.path, f"there is no site for a {type(block.module).__name__}")


def list_outsiders(plan: Plan) -> None:
    """List the layers that vLLM knows, and that no seam has looked at."""
    inside = {module for each in (plan, plan.draft) if each for _, module in each.modules()}
    paths = {module: path for path, module in plan.model.named_modules()}
    for name, layer in _registered(plan).items():
        if layer not in inside and layer in paths:
            plan.skip(paths[layer], f"there is no site for a {type(layer).__name__}")
        elif layer not in inside:
            plan.skip(name, "it lies outside the target model, as a draft model's layers do")


def dense_blocks(plan: Plan) -> list[Block]:
    return [block for block in blocks(plan) if not block.cores]


def blocks(plan: Plan) -> list[Block]:
    registered = frozenset(_registered(plan).values())
    # A layer of experts runs its shared experts itself, and its site scans their output.
    shared = {moe.shared_experts(each) for each in filter(None, map(moe.runner_of, registered))}

    def search(path: str, parent: nn.Module, layer: nn.Module | None) -> Iterator[Block]:
        if layer is parent and (loose := _loose_mlp(path, parent)):
            yield loose
        for name, child in parent.named_children():
            inner, cores = f"{path}.{name}", registered.intersection(child.modules())
            if child in shared or _is_linear(child):
                continue
            if layer is not None and isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield from search(inner, child, layer)
            elif layer is not None and cores and _is_decoder_layer(child, registered):
                yield from search(inner, child, child)
            elif cores:
                if layer is not None:
                    yield Block(inner, child, layer, cores)
                if child not in registered:
                    yield from search(inner, child, None)
            elif _is_block(child, is_nested=layer is None):
                yield Block(inner, child, layer)

    found = [block for path, layer in _decoder_layers(plan) for block in search(path, layer, layer)]
    uses = Counter(block.module for block in found)
    return [each if uses[each.module] == 1 else replace(each, decoder_layer=None) for each in found]


def _is_inside(path: str, others: list[str]) -> bool:
    return f"{path}.".startswith(tuple(f"{each}." for each in others))


def _registered(plan: Plan) -> dict[str, nn.Module]:
    """Find the layers with a cache, a state or experts, all of which vLLM registers."""
    layers = plan.config.compilation_config.static_forward_context
    # It also registers LoRA's linear layers, if they run on two streams.
    return {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer, nn.Module) and not _is_linear(layer)
    }


def _decoder_layers(plan: Plan) -> Iterator[tuple[str, nn.Module]]:
    """Find the decoder layers: the members of the outermost lists with a registered layer."""
    registered, inside = set(_registered(plan).values()), set[nn.Module]()
    paths = {module: path for path, module in plan.modules()}
    for module in paths:
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and module not in inside:
            parts = set(module.modules())
            if not registered.isdisjoint(parts):
                # A model may also keep slices of its list, to run its halves apart.
                new = [each for each in module.children() if each in paths and each not in inside]
                inside |= parts
                yield from ((paths[each], each) for each in new)


def _is_decoder_layer(module: nn.Module, registered: frozenset[nn.Module]) -> bool:
    """Whether a module is a layer within a layer, as a draft's is: it has both kinds of block."""
    has_mixer = has_feed_forward = False
    for child in () if module in registered else module.children():
        cores = registered.intersection(child.modules())
        if any(map(_mixes, cores)):
            has_mixer = True
        elif cores or (_is_block(child, is_nested=True) and closing_layers(child)):
            has_feed_forward = True
    return has_mixer and has_feed_forward


def _loose_mlp(path: str, layer: nn.Module) -> Block | None:
    """Gather the linear layers that a decoder layer calls itself, under the last one's name."""
    own = {name: each for name, each in layer.named_children() if _is_linear(each)}
    if not (last := [name for name, each in own.items() if closing_layers(each)]):
        return None
    return Block(f"{path}.{last[-1]}", LooseLayers(own), layer)


class LooseLayers(nn.ModuleDict):
    """An MLP that is no module in the model, and so has no `forward` to watch."""


def closing_layers(module: nn.Module) -> list[nn.Module]:
    """List the linear layers in a module whose results are summed over the tensor ranks."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    return [each for each in module.modules() if isinstance(each, RowParallelLinear)]


def _mixes(layer: nn.Module) -> bool:
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    return isinstance(layer, AttentionLayerBase)  # which recurrent layers are too


def _is_linear(module: nn.Module) -> bool:
    from vllm.model_executor.layers.linear import LinearBase

    return isinstance(linears.unwrapped(module), LinearBase | nn.Linear)


def _is_block(module: nn.Module, *, is_nested: bool) -> bool:
    """Whether a module is a block: it has several projections, or is the output one of a block."""
    layers = [each for _, each in linears.parts(module) if _is_linear(each)]
    return len(layers) > 1 or (bool(closing_layers(module)) and not is_nested)
