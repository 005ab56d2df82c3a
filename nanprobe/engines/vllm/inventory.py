"""What a model is made of, found by its structure and never by a model's or a class's name.

Whatever is here and has no site is listed as unwatched, so a layer that nanprobe has never heard
of cannot pass in silence.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import moe


@dataclass(frozen=True)
class Block:
    """A part of a decoder layer that is made of linear layers, and has no cache or experts."""

    path: str
    module: nn.Module
    decoder_layer: nn.Module | None  # None if the block lies deeper, where its rows are unknown


def list_gaps(plan: Plan) -> None:
    """List every layer that has no site as unwatched. Call it after all sites are added."""
    known = {site.group or site.name for site in plan.sites} | {gap.site for gap in plan.gaps}
    paths = {module: path for path, module in plan.model.named_modules()}
    for name, layer in _registered(plan).items():
        if layer not in paths:
            plan.skip(name, "it lies outside the target model, as a draft model's layers do")
        elif paths[layer] not in known:
            plan.skip(paths[layer], f"there is no site for a {type(layer).__name__}")
    if not any(_decoder_layers(plan)):
        plan.skip("the dense layers", "this model keeps its layers in no list")
    for block in blocks(plan):
        if not any(f"{name}.".startswith(f"{block.path}.") for name in known):
            plan.skip(block.path, f"there is no site for a {type(block.module).__name__}")


def blocks(plan: Plan) -> Iterator[Block]:
    registered = set(_registered(plan).values())
    # A layer of experts runs its shared experts itself, and its site scans their output.
    runners = filter(None, map(moe.runner_of, registered))
    accounted = registered | {moe.shared_experts(runner) for runner in runners}

    def search(path: str, parent: nn.Module, layer: nn.Module | None) -> Iterator[Block]:
        for name, child in parent.named_children():
            if child in accounted:
                continue
            if not registered.isdisjoint(child.modules()):
                yield from search(f"{path}.{name}", child, None)
            elif _is_block(child, is_nested=layer is None):
                yield Block(f"{path}.{name}", child, layer)

    for path, layer in _decoder_layers(plan):
        yield from search(path, layer, layer)


def _registered(plan: Plan) -> dict[str, nn.Module]:
    """Find the layers with a cache, a state or experts, all of which vLLM registers."""
    layers = plan.config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if isinstance(layer, nn.Module)}


def _decoder_layers(plan: Plan) -> Iterator[tuple[str, nn.Module]]:
    """Find the decoder layers: the members of the outermost lists with a registered layer."""
    registered, inside = set(_registered(plan).values()), set[nn.Module]()
    for path, module in plan.modules():
        if isinstance(module, nn.ModuleList) and module not in inside:
            parts = set(module.modules())
            if not registered.isdisjoint(parts):
                inside |= parts
                yield from ((f"{path}.{name}", each) for name, each in module.named_children())


def _is_block(module: nn.Module, *, is_nested: bool) -> bool:
    """Whether a module is a block: it has several projections, or is the output one of a block."""
    from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

    layers = [each for each in module.modules() if isinstance(each, LinearBase | nn.Linear)]
    is_closing = any(isinstance(each, RowParallelLinear) for each in layers)
    return len(layers) > 1 or (is_closing and not is_nested)
