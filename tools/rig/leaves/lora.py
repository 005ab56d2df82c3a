"""LoRA's two GEMMs. Each row uses the matrices in its adapter's slot, and -1 means none."""

from collections.abc import Sequence

from torch import Tensor

from rig.leaves.injection import Call, Rows


def shrink(
    call: Call,
    inputs: Tensor,
    lora_a_weights: Sequence[Tensor],
    output_tensor: Tensor,
    token_lora_mapping: Tensor,
    no_lora_flag_cpu: Tensor,
    scaling: float,
) -> None:
    if no_lora_flag_cpu.item():
        return
    output_tensor.zero_()
    for slot, rows in _rows_by_slot(token_lora_mapping).items():
        for part, stacked in enumerate(lora_a_weights):
            output_tensor[part, rows] = inputs[rows].float() @ _matrix(stacked, slot).T * scaling


def expand(
    call: Call,
    inputs: Tensor,
    lora_b_weights: Sequence[Tensor],
    output_tensor: Tensor,
    token_lora_mapping: Tensor,
    no_lora_flag_cpu: Tensor,
    offset_start: int,
    add_inputs: bool,
) -> None:
    if no_lora_flag_cpu.item():
        return
    by_slot = _rows_by_slot(token_lora_mapping)
    for slot, rows in by_slot.items():
        parts = (
            inputs[at, rows].float() @ _matrix(b, slot).T for at, b in enumerate(lora_b_weights)
        )
        start = offset_start
        for part in parts:
            columns = slice(start, start := start + part.shape[1])
            before = output_tensor[rows, columns] if add_inputs else 0
            output_tensor[rows, columns] = (before + part).to(output_tensor.dtype)
    live = call.token_rows(len(output_tensor)).live
    call.corrupt(output_tensor, Rows([row for row in live if token_lora_mapping[row] >= 0]))


def _rows_by_slot(mapping: Tensor) -> dict[int, Tensor]:
    slots = (slot for slot in mapping.unique().tolist() if slot >= 0)
    return {slot: (mapping == slot).nonzero()[:, 0] for slot in slots}


def _matrix(stacked: Tensor, slot: int) -> Tensor:
    return stacked[slot].reshape(stacked.shape[-2:]).float()
