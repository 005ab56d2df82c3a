"""The plugin's sites without vLLM, and the shapes of one of Kimi-K2.6's eight ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nanprobe.device import layout
from nanprobe.device.operands import OperandTable
from nanprobe.incident import Role
from nanprobe.operations.attention import MLA_DECODE, MLA_PREFILL
from nanprobe.operations.dense import HIDDEN_STATES, LOGITS
from nanprobe.operations.moe import MOE
from nanprobe.operations.spec import Operand, Scan
from nanprobe.tracer.site import Site

LATENT, ROTARY, NOPE, VALUE, PAGE = 512, 64, 128, 128, 64
SOFTMAX_SCALE = (NOPE + ROTARY) ** -0.5
ROW_CAPACITIES = [8192, 8192, 256, 0]  # of a server whose steps hold 8,192 tokens and 256 requests
SCANNED = ("output", "shared_output", "input", "q", "kv_c", "k_pe")  # of `decode_operands`

_DENSE = OperandTable(
    [
        Operand("output", Role.OUTPUT, scan=Scan.FINITE),
        Operand("logits", Role.OUTPUT, scan=Scan.CANDIDATES),
        Operand("input", Role.INPUT, scan=Scan.FINITE),
    ]
)


@dataclass(frozen=True)
class Shapes:
    layers: int = 61
    hidden: int = 7168
    heads: int = 8
    query_latent: int = 1536
    experts: int = 384
    top_k: int = 8
    expert_width: int = 256
    vocabulary: int = 163_840


def decode(layer: int = 0) -> Site:
    scalars = {
        "softmax_scale": SOFTMAX_SCALE,
        "kv_lora_rank": LATENT,
        "slot_axis": 1,
        "causal": True,
        "q_scale": 1.0,
        "k_scale": 1.0,
        "kv_cache_dtype": "auto",
    }
    name = f"layers.{layer}.attn.decode"
    return Site(name, MLA_DECODE, "FLASHINFER_MLA", scalars=scalars, page_size=PAGE)


def decode_operands(
    shapes: Shapes, batch: int, ones: Callable[..., Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The operands of one layer's attention and MoE. `ones` makes a tensor from its sizes."""
    cache = ones(batch + 1, PAGE, LATENT + ROTARY)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=cache.device)
    attention = {
        "output": ones(batch, shapes.heads, LATENT),
        "q": ones(batch, shapes.heads, NOPE + ROTARY),
        "kv_c": ones(batch, LATENT),
        "k_pe": ones(batch, shapes.query_latent + LATENT + ROTARY)[:, None, -ROTARY:],
        "query": ones(batch, shapes.heads, LATENT + ROTARY),
        "null_block": cache[:1],
        "kv_cache": cache,
        "block_table": starts[1:, None],
        "seq_lens": torch.full_like(starts[1:], PAGE),
        "query_start_loc": starts,
    }
    moe = {name: ones(batch, shapes.hidden) for name in ("output", "shared_output", "input")}
    return attention, moe | {"router_logits": ones(batch, shapes.experts)}


def prefill(layer: int = 0) -> Site:
    return Site(
        f"layers.{layer}.attn.prefill",
        MLA_PREFILL,
        "FLASH_ATTN (FA4)",
        scalars={"softmax_scale": SOFTMAX_SCALE, "causal": False},
        value_names=("max_seqlen_q", "max_seqlen_k", "chunk"),
    )


def moe(layer: int = 0) -> Site:
    return Site(f"layers.{layer}.mlp.experts", MOE, "TritonExperts")


def hidden_states() -> Site:
    return Site("final_hidden_states", HIDDEN_STATES, "", operands=_DENSE)


def logits(name: str = "logits") -> Site:
    return Site(name, LOGITS, "", operands=_DENSE, space=layout.LOGITS)
