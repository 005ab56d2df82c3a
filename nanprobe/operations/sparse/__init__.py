"""Sparse MLA, in which each row attends to the keys that an indexer chose for it."""

from functools import partial

from nanprobe.incident import Role
from nanprobe.operations.attention import MLA_DECODE
from nanprobe.operations.spec import Columns, Keep, Kind, Operand, Operation, Scan

_kind = partial(Kind, part_of_layer="attention")
_ATTENTION = _kind("attention.sparse", "sparse attention ({backend})")
_INDEXER = _kind("attention.indexer", "the indexer of sparse attention ({backend})")

INDEXER_INPUTS = (
    Operand("index_query", Role.INPUT, scan=Scan.FINITE),
    # One projection makes both: the key before its norm, and then a weight for each head.
    Operand("index_key_and_weights", Role.INPUT, scan=Scan.FINITE),
)

_operation = partial(Operation, family=__name__, kind=_ATTENTION, columns=Columns.HEADS)
SPARSE_MLA = _operation(
    name="sparse_mla",
    operands=(
        *MLA_DECODE.operands,
        # Positions within the row's request, or -1. They follow from the user's text.
        Operand("topk_indices", Role.INNER, Keep.ROWS),
        # Only on the device, where this launch scans them to save one.
        *INDEXER_INPUTS,
    ),
)
SPARSE_MLA_LAYER = _operation(
    name="sparse_mla_layer",
    operands=MLA_DECODE.operands,
    why_no_reference="this prefill was watched as a whole, without the keys that it chose",
)
INDEXER = _operation(
    name="indexer",
    kind=_INDEXER,
    # The output is the keys as they were stored, without their scales.
    operands=(Operand("output", Role.OUTPUT, scan=Scan.FINITE), *INDEXER_INPUTS),
    columns=Columns.FEATURES,
    why_no_reference="the indexer's scores and its earlier keys are not kept",
)

OPERATIONS = (SPARSE_MLA, SPARSE_MLA_LAYER, INDEXER)
KINDS = (_ATTENTION, _INDEXER)
