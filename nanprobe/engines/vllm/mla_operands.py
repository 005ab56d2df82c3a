"""The operands of MLA's sites. docs/format.md describes them for readers."""

from nanprobe.device.layout import (
    FINITE,
    HEADS,
    KEY_STARTS,
    KEYS,
    QUERY_STARTS,
    ROWS,
)
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm.kv_cache import PAGED_OPERANDS

_OUTPUT = Operand("output", "output", HEADS, FINITE)


def _prefill(key_role: str) -> OperandTable:
    # Keys and values are not scanned: a bad one always reaches the output.
    return OperandTable(
        [
            _OUTPUT,
            Operand("lse", "output", HEADS, FINITE),
            Operand("q", "input", HEADS, FINITE),
            Operand("k", key_role, KEYS),
            Operand("v", key_role, KEYS),
            Operand("cu_seqlens_q", "index", QUERY_STARTS),
            Operand("cu_seqlens_k", "index", KEY_STARTS),
            # The cast to FP8 saturates, which erases an Inf.
            Operand("q_before_cast", "input", HEADS, FINITE),
        ]
    )


NEW_TOKENS = _prefill("input")
CONTEXT = _prefill("cache")
PREFILL_VALUES = ("max_seqlen_q", "max_seqlen_k", "chunk")

MERGE = OperandTable(
    [
        _OUTPUT,
        Operand("lse", "output", HEADS, FINITE),
        Operand("prefix_output", "input", HEADS),
        Operand("suffix_output", "input", HEADS),
        # An Inf of either sign marks a side with no keys. Their producers scanned them.
        Operand("prefix_lse", "inner", HEADS),
        Operand("suffix_lse", "inner", HEADS),
    ]
)

DECODE = OperandTable(
    [
        _OUTPUT,
        # The layer's own inputs are the ones scanned, since quantising can erase a NaN or an Inf.
        Operand("q", "input", HEADS, FINITE),
        Operand("kv_c", "input", ROWS, FINITE),
        Operand("k_pe", "input", ROWS, FINITE),
        *(Operand(name, "input", HEADS) for name in ("query", "query_nope", "query_rope")),
        *PAGED_OPERANDS,
    ]
)
