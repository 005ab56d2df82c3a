"""The look-up in an embedding table that tensor parallelism has split by token."""

from torch import Tensor

from rig.leaves.injection import Call


def own_rows(
    call: Call,
    out: Tensor,
    input_ids: Tensor,
    weight: Tensor,
    org_vocab_start_index: int,
    org_vocab_end_index: int,
    num_org_vocab_padding: int,
    added_vocab_start_index: int,
    added_vocab_end_index: int,
) -> None:
    """A token of another rank gives zeros. Added tokens lie after the others and their padding."""
    added_row = org_vocab_end_index - org_vocab_start_index + num_org_vocab_padding
    out.zero_()
    for start, stop, first_row in (
        (org_vocab_start_index, org_vocab_end_index, 0),
        (added_vocab_start_index, added_vocab_end_index, added_row),
    ):
        is_own = (input_ids >= start) & (input_ids < stop)
        out[is_own] = weight[input_ids[is_own].long() - start + first_row]
