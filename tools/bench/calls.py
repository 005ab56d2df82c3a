"""Made-up calls with Kimi's shapes, and a tracer to show them to."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench import sites
from bench.sites import LATENT, NOPE, PAGE, ROTARY, VALUE, Shapes
from nanprobe.device import layout
from nanprobe.device.link import HostLink
from nanprobe.incident.snapshot import Snapshot
from nanprobe.settings import Settings
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer

_SHAPES = Shapes()


@dataclass(frozen=True)
class Call:
    """One request's, at one site."""

    site: Site
    tensors: dict[str, Tensor]
    kv_len: int
    values: tuple[int, ...] = ()

    def batch(self) -> StepBatch:
        rows = len(self.tensors["output"])
        lengths, starts = (np.array([rows]), np.array([self.kv_len])), np.array([0, rows])
        return StepBatch(["one"], *lengths, np.array([rows > 1]), rows, [starts] * layout.SPACES)

    def probe(self) -> None:
        self.site.probe(self.tensors, 0, self.values)

    def spoilt(self) -> "Call":
        output = self.tensors["output"].clone()
        output[-1, 0] = torch.nan
        return replace(self, tensors=self.tensors | {"output": output})


def decode(kv_len: int) -> Call:
    """Its output is right."""
    pages = kv_len // PAGE
    cache, query = (
        _random(pages + 1, PAGE, LATENT + ROTARY),
        _random(1, _SHAPES.heads, LATENT + ROTARY),
    )
    slots = cache[1:].flatten(0, 1).float()
    output = (query.float() @ slots.T * sites.SOFTMAX_SCALE).softmax(-1) @ slots[:, :LATENT]
    tensors = {"output": output.bfloat16(), "query": query, "kv_cache": cache}
    tensors["block_table"] = torch.arange(1, pages + 1).int()[None]
    tensors |= {"seq_lens": _integers(kv_len), "query_start_loc": _integers(0, 1)}
    return Call(sites.decode(), tensors, kv_len)


def prefill(queries: int, keys: int) -> Call:
    """Its output is random, since computing it is the work that a replay is timed for."""
    heads = _SHAPES.heads
    tensors = {
        "output": _random(queries, heads, VALUE),
        "q": _random(queries, heads, NOPE + ROTARY),
    }
    tensors |= {"k": _random(keys, heads, NOPE + ROTARY), "v": _random(keys, heads, VALUE)}
    tensors |= {"cu_seqlens_q": _integers(0, queries), "cu_seqlens_k": _integers(0, keys)}
    return Call(sites.prefill(), tensors, queries + keys, (queries, keys, 0))


def moe(rows: int, shapes: Shapes = _SHAPES) -> Call:
    """Its output is right. All experts share one set of bf16 weights, to spare the memory."""
    w13 = _random(2 * shapes.expert_width, shapes.hidden) * shapes.hidden**-0.5
    w2 = _random(shapes.hidden, shapes.expert_width) * shapes.expert_width**-0.5
    given, logits = _random(rows, shapes.hidden), torch.randn(rows, shapes.experts)
    gate, up = (given.float() @ w13.float().T).chunk(2, 1)
    output = (functional.silu(gate) * up) @ w2.float().T

    def weights(snapshot: Snapshot) -> dict[str, Tensor]:
        chosen = logits[snapshot.bad_rows].topk(shapes.top_k).indices.unique().tolist()
        pair = {"w13": w13, "w2": w2}.items()
        return {f"experts.{number}.{name}": each for number in chosen for name, each in pair}

    site = sites.moe()
    site.weights = weights
    site.scalars = {"scoring": "sigmoid", "top_k": shapes.top_k, "groups": 1, "has_bias": False}
    site.scalars |= {"renormalize": True, "routed_scaling_factor": 1.0, "layout": "plain"}
    site.scalars |= {"activation_scale": "none", "activation": "silu", "swiglu": [None] * 3}
    site.scalars |= {"arguments": {"w1": "w13", "w2": "w2"}, "local_experts": shapes.experts}
    return Call(site, {"output": output.bfloat16(), "input": given, "router_logits": logits}, rows)


@contextlib.contextmanager
def tracing(
    watched: Sequence[Site], parent: str | None = None, **settings: Any
) -> Iterator[Tracer]:
    """With a folder of its own, which is gone afterwards."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        given, link = Settings(dir=Path(folder), **settings), HostLink(torch.device("cpu"))
        tracer = Tracer(given, link, watched, sites.ROW_CAPACITIES, Identity({"engine": "bench"}))
        try:
            yield tracer
        finally:
            tracer.close(60)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _integers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
