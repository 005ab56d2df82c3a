"""Layers with the shapes of one Kimi rank, in plain torch.

Each probe gets the shapes and strides that vLLM gives it, between kernels that turn the L2 cache
over. The kernels are not vLLM's: one dense MLP stands for a token's experts, and every request
attends to one page. So the time that probes add carries over, and the step's own time does not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from bench.gpu.watchers import Watcher
from bench.sites import LATENT, NOPE, PAGE, ROTARY, SOFTMAX_SCALE, VALUE, Shapes

Forward = Callable[[Watcher], None]
# Gets a layer's number, q, kv_c and k_pe. Gives each head's values, and the probe's tensors.
_Attend = Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, dict[str, Tensor]]]
_RANKS, _CANDIDATES = 8, 20


class Stack:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self.shapes, self.device = shapes, device
        hidden, heads, width = shapes.hidden, shapes.heads, shapes.expert_width
        sizes = {
            "down": (shapes.query_latent + LATENT + ROTARY, hidden),
            "q": (heads * (NOPE + ROTARY), shapes.query_latent),
            "kv": (heads * (NOPE + VALUE), LATENT),
            "out": (hidden, heads * VALUE),
            "router": (shapes.experts, hidden),
            "shared.up": (2 * width, hidden),
            "shared.down": (hidden, width),
            "routed.up": (2 * width * shapes.top_k, hidden),
            "routed.down": (hidden, width * shapes.top_k),
        }
        self._layers = [
            {name: self._random(*size) * size[1] ** -0.5 for name, size in sizes.items()}
            for _ in range(shapes.layers)
        ]
        self._head = self._random(shapes.vocabulary // _RANKS, hidden) * hidden**-0.5

    def decode(self, batch: int) -> Forward:
        caches = self._random(self.shapes.layers, batch + 1, PAGE, LATENT + ROTARY)
        starts = torch.arange(batch + 1, dtype=torch.int32, device=self.device)
        indices = {"block_table": starts[1:, None], "query_start_loc": starts}
        indices["seq_lens"] = torch.full_like(starts[1:], PAGE)

        def attend(layer: int, q: Tensor, kv_c: Tensor, k_pe: Tensor) -> Any:
            up = self._layers[layer]["kv"].view(-1, NOPE + VALUE, LATENT)
            absorbed = (q[..., :NOPE].transpose(0, 1) @ up[:, :NOPE]).transpose(0, 1)
            query, cache = torch.cat([absorbed, q[..., NOPE:]], -1), caches[layer]
            output = (query @ cache[1:].mT * SOFTMAX_SCALE).softmax(-1) @ cache[1:, :, :LATENT]
            seen = {"output": output, "q": q, "kv_c": kv_c, "k_pe": k_pe, "query": query}
            seen |= {"null_block": cache[:1], "kv_cache": cache, **indices}
            return (output.transpose(0, 1) @ up[:, NOPE:].mT).transpose(0, 1), seen

        return self._forward(batch, batch, attend)

    def prefill(self, tokens: int) -> Forward:
        starts = torch.tensor([0, tokens], dtype=torch.int32, device=self.device)

        def attend(layer: int, q: Tensor, kv_c: Tensor, k_pe: Tensor) -> Any:
            both = linear(kv_c, self._layers[layer]["kv"]).view(tokens, -1, NOPE + VALUE)
            k = torch.cat([both[..., :NOPE], k_pe.expand(-1, q.shape[1], -1)], -1)
            v = both[..., NOPE:]
            query, key, value = (each.transpose(0, 1)[None] for each in (q, k, v))
            mixed = scaled_dot_product_attention(query, key, value, is_causal=True)
            output = mixed[0].transpose(0, 1).contiguous()
            seen = {"output": output, "q": q, "k": k, "v": v}
            return output, seen | {"cu_seqlens_q": starts, "cu_seqlens_k": starts}

        return self._forward(tokens, 1, attend)

    def _forward(self, tokens: int, sampled: int, attend: _Attend) -> Forward:
        shapes, embedded = self.shapes, self._random(tokens, self.shapes.hidden)

        def forward(watcher: Watcher) -> None:
            hidden = embedded
            for number, weights in enumerate(self._layers):
                parts = [shapes.query_latent, LATENT, ROTARY]
                q_c, kv_c, k_pe = linear(_norm(hidden), weights["down"]).split(parts, 1)
                q = linear(_norm(q_c), weights["q"]).view(tokens, shapes.heads, -1)
                values, seen = attend(number, q, _norm(kv_c), k_pe[:, None])
                watcher.see(2 * number, seen)
                hidden = hidden + linear(values.flatten(1), weights["out"])
                given = _norm(hidden)
                routed, shared = (_mlp(given, weights, name) for name in ("routed", "shared"))
                seen = {"output": routed, "shared_output": shared, "input": given}
                seen["router_logits"] = linear(given, weights["router"])
                watcher.see(2 * number + 1, seen)
                hidden = hidden + routed + shared
            self._sample(_norm(hidden), sampled, watcher)

        return forward

    def _sample(self, hidden: Tensor, rows: int, watcher: Watcher) -> None:
        place = 2 * self.shapes.layers
        watcher.see(place, {"input": hidden})
        logits = linear(hidden[-rows:], self._head).repeat(1, _RANKS)  # for the all-gather
        watcher.see(place + 1, {"logits": logits, "input": hidden[-rows:]})
        processed = logits.float()
        watcher.see(place + 2, {"logits": processed})
        best = processed.topk(_CANDIDATES)
        watcher.see(place + 3, {"logits": processed.fill_(-torch.inf).scatter_(1, *best[::-1])})

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)


def _norm(values: Tensor) -> Tensor:
    return rms_norm(values, [values.shape[-1]])


def _mlp(values: Tensor, weights: dict[str, Tensor], name: str) -> Tensor:
    gate, up = linear(values, weights[f"{name}.up"]).chunk(2, 1)
    return linear(silu(gate) * up, weights[f"{name}.down"])
