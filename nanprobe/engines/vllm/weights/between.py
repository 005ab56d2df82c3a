"""Lists the weights that a vLLM model uses between two sites."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from nanprobe.engines.common import between
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.weights.check import dense_weights
from nanprobe.tracer.site import Site
from nanprobe.tracer.writer.weights import Weight


def weights_between(plan: Plan, clean: str | None, site: Site) -> Iterator[Weight]:
    # A client or a vision tower may have supplied the embeddings.
    is_optional = site.name == between.EMBEDDINGS_SITE
    for path, module in modules_between(plan, clean, site):
        weights = {each.name: each for each in dense_weights(path, module)}
        for name, tensor in module.named_buffers(path, recurse=False):
            weights.setdefault(name, Weight(name, tensor))
        yield from (replace(each, may_be_bypassed=is_optional) for each in weights.values())


def modules_between(plan: Plan, clean: str | None, site: Site) -> Iterator[tuple[str, nn.Module]]:
    if own := plan if site.model == "target" else plan.draft:
        modules = own.modules(remove_duplicate=False)
        yield from between.modules_between(modules, own.sites, clean, site)
