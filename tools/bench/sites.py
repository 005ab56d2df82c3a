"""The plugin's sites without vLLM, and the shapes of one of Kimi-K2.6's eight ranks."""

from dataclasses import dataclass

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm import mla_operands
from nanprobe.tracer.site import Site

LATENT, ROTARY, NOPE, VALUE, PAGE = 512, 64, 128, 128, 64
SOFTMAX_SCALE = (NOPE + ROTARY) ** -0.5
ROW_CAPACITIES = [8192, 8192, 256]  # of a server whose steps hold 8,192 tokens and 256 requests

_DENSE = OperandTable(
    [
        Operand("output", "output", rule=layout.FINITE),
        Operand("shared_output", "output", rule=layout.FINITE),
        Operand("logits", "output", rule=layout.CANDIDATES),
        Operand("input", "input", rule=layout.FINITE),
        Operand("router_logits", "inner"),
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
    name = f"layers.{layer}.attn.decode"
    site = Site(name, "attention.decode", "FLASHINFER_MLA", "mla_decode", mla_operands.DECODE)
    site.scalars = {"softmax_scale": SOFTMAX_SCALE, "kv_lora_rank": LATENT, "slot_axis": 1}
    site.scalars |= {"causal": True, "q_scale": 1.0, "k_scale": 1.0, "kv_cache_dtype": "auto"}
    site.page_size = PAGE
    return site


def prefill(layer: int = 0) -> Site:
    name, operands = f"layers.{layer}.attn.prefill", mla_operands.NEW_TOKENS
    site = Site(name, "attention.prefill", "FLASH_ATTN (FA4)", "mla_prefill", operands)
    site.scalars = {"softmax_scale": SOFTMAX_SCALE, "causal": False}
    site.value_names = mla_operands.PREFILL_VALUES
    return site


def moe(layer: int = 0) -> Site:
    return Site(f"layers.{layer}.mlp.experts", "moe", "TritonExperts", "moe", _DENSE)


def hidden_states() -> Site:
    return Site("final_hidden_states", "module", "", "hidden_states", _DENSE)


def logits(name: str = "logits") -> Site:
    return Site(name, name, "", "logits", _DENSE, layout.LOGITS)
