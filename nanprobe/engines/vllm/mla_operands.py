"""The operands of MLA's sites. docs/format.md describes them for readers."""

from nanprobe.device.layout import (
    FINITE,
    HEADS,
    KEY_STARTS,
    KEYS,
    LENGTHS,
    MASKED,
    PAGES,
    QUERY_STARTS,
    ROWS,
    TABLE,
)
from nanprobe.device.operands import Operand, OperandTable

_OUTPUT = Operand("output", "output", HEADS, FINITE)


def _prefill(key_role: str) -> OperandTable:
    # Keys and values are not scanned: a bad one always reaches the output.
    return OperandTable(
        [
            _OUTPUT,
            Operand("lse", "output", HEADS, FINITE),  # every query of a call has keys in it
            Operand("q", "input", HEADS, FINITE),
            Operand("k", key_role, KEYS),
            Operand("v", key_role, KEYS),
            Operand("cu_seqlens_q", "index", QUERY_STARTS),
            Operand("cu_seqlens_k", "index", KEY_STARTS),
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
        # -inf marks a request that has no context.
        Operand("prefix_lse", "input", HEADS, MASKED),
        Operand("suffix_lse", "input", HEADS, MASKED),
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
        Operand("kv_cache", "cache", PAGES),
        Operand("block_table", "index", TABLE),
        Operand("seq_lens", "index", LENGTHS),
        Operand("query_start_loc", "index", QUERY_STARTS),
    ]
)
