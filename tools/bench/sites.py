"""The plugin's sites without vLLM, and the shapes of one of Kimi-K2.6's eight ranks."""

from dataclasses import dataclass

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
