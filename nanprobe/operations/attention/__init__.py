"""Attention: MLA's prefill, merge and decode, ordinary attention, and the write to the KV cache."""

from functools import partial

from nanprobe.incident import Role
from nanprobe.operations.spec import Columns, Keep, Kind, Operand, Operation, Scan

_kind = partial(Kind, part_of_layer="attention", has_context_chunks=True)
_PREFILL = _kind("attention.prefill", "{kernel} prefill attention", has_one_phase=True)
_DECODE = _kind("attention.decode", "{kernel} decode attention", has_one_phase=True)
_MERGE = _kind("attention.merge", "the merge of attention chunks ({backend})", has_one_phase=True)
_WHOLE = _kind("attention", "attention ({backend})")
_WRITE = Kind(
    "kv_write",
    "the KV cache write ({backend})",
    sentence_if_no_request="{what} left NaN or Inf in the null block{where}, {when}",
    conclusion_if_computed="Finite values were stored as non-finite ones, which points to {what}",
    part_of_layer="attention",
    fills_cache=True,
)

_index = partial(Operand, role=Role.INDEX, is_structure=True)
_OUTPUT = Operand("output", Role.OUTPUT, Keep.HEADS, Scan.FINITE)
_LSE = Operand("lse", Role.OUTPUT, Keep.HEADS, Scan.FINITE, is_lse=True)
_Q, _K, _V = (Operand(name, Role.INPUT, Keep.HEADS, Scan.FINITE) for name in "qkv")
_LATENTS = [Operand(name, Role.INPUT, scan=Scan.FINITE) for name in ("kv_c", "k_pe")]
_NULL_BLOCK = Operand("null_block", Role.CACHE, Keep.WHOLE, Scan.HAZARD)
_PAGED = (
    _NULL_BLOCK,
    Operand("kv_cache", Role.CACHE, Keep.PAGES),
    _index("block_table", keep=Keep.TABLE),
    _index("seq_lens", keep=Keep.LENGTHS),
    _index("query_start_loc", keep=Keep.QUERY_STARTS),
    _index("block_ids", keep=Keep.WHOLE),  # of the pages that were copied; the probe adds it
)

_operation = partial(Operation, family=__name__, columns=Columns.HEADS)
MLA_PREFILL = _operation(
    name="mla_prefill",
    kind=_PREFILL,
    operands=(
        _OUTPUT,
        _LSE,
        _Q,
        # Keys and values are not scanned, because a bad one always reaches the output.
        *(Operand(name, Role.INPUT, Keep.KEYS) for name in "kv"),
        _index("cu_seqlens_q", keep=Keep.QUERY_STARTS),
        _index("cu_seqlens_k", keep=Keep.KEY_STARTS),
        # The cast to FP8 saturates, which erases an Inf.
        Operand("q_before_cast", Role.INPUT, Keep.HEADS, Scan.FINITE),
    ),
)
MERGE = _operation(
    name="merge",
    kind=_MERGE,
    operands=(
        _OUTPUT,
        _LSE,
        *(Operand(name, Role.INPUT, Keep.HEADS) for name in ("prefix_output", "suffix_output")),
        # An Inf of either sign marks a side with no keys. The sites that made these scanned them.
        *(
            Operand(name, Role.INNER, Keep.HEADS, is_lse=True)
            for name in ("prefix_lse", "suffix_lse")
        ),
    ),
)
MLA_DECODE = _operation(
    name="mla_decode",
    kind=_DECODE,
    operands=(
        _OUTPUT,
        # The layer's inputs are scanned, and not the kernel's, since quantising can erase a NaN.
        _Q,
        *_LATENTS,
        *(Operand(name, Role.INPUT, Keep.HEADS) for name in ("query", "query_nope", "query_rope")),
        *_PAGED,
    ),
)
ATTENTION = _operation(name="attention", kind=_WHOLE, operands=(_OUTPUT, _Q, _K, _V, *_PAGED))
OPAQUE_ATTENTION = _operation(
    name="opaque_attention",
    kind=_WHOLE,
    operands=(_OUTPUT, _Q, _K, _V),
    columns=Columns.FEATURES,
    why_no_reference="the cache of sparse or context-parallel attention is not kept",
)
KV_WRITE = _operation(
    name="kv_write",
    kind=_WRITE,
    operands=(
        Operand("output", Role.OUTPUT, scan=Scan.FINITE),
        *_LATENTS,
        *(Operand(name, Role.INPUT, scan=Scan.FINITE) for name in "kv"),  # in place of those
        _index("slot_mapping"),
        _NULL_BLOCK,
    ),
    columns=Columns.FEATURES,
)

OPERATIONS = (MLA_PREFILL, MERGE, MLA_DECODE, ATTENTION, OPAQUE_ATTENTION, KV_WRITE)
KINDS = (_PREFILL, _DECODE, _MERGE, _WHOLE, _WRITE)
