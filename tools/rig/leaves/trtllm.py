"""FlashInfer's TRT-LLM kernels for ordinary attention: one for prefills, and one for decodes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rig.leaves.attention import Extras, spans_of
from rig.leaves.injection import Call
from rig.leaves.paged import attend_pages


@dataclass(frozen=True)
class Operands:
    """The parameters that the two kernels share."""

    query: Tensor
    kv_cache: tuple[Tensor, Tensor]
    kv_layout: str
    block_tables: Tensor
    seq_lens: Tensor
    bmm1_scale: float
    bmm2_scale: float
    window_left: int
    sinks: Tensor | None
    out: Tensor

    def attend(self, call: Call, spans: list[slice], causal: bool) -> Tensor:
        keys, values = self.kv_cache
        if self.sinks is not None and self.sinks.dtype != torch.float32:
            raise RuntimeError("attention_sinks must be a float tensor")
        if not self.query.is_contiguous():
            raise RuntimeError("the query must be contiguous")
        if self.kv_layout == "HND":
            keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        call.evidence.update(k=keys, v=values)
        batch = spans, self.block_tables, self.seq_lens
        scales = self.bmm1_scale, self.bmm2_scale
        extras = Extras(self.window_left, self.sinks)
        attend_pages(call, self.query, (keys, values), self.out, *batch, scales, causal, extras)
        return self.out


def context(call: Call, operands: Operands, cum_seq_lens_q: Tensor, causal: bool) -> Tensor:
    return operands.attend(call, spans_of(cum_seq_lens_q.tolist()), causal)


def decode(
    call: Call, operands: Operands, q_len_per_req: int | None, cum_seq_lens_q: Tensor | None
) -> Tensor:
    if cum_seq_lens_q is not None:
        return context(call, operands, cum_seq_lens_q, causal=True)
    offsets = range(0, len(operands.query) + 1, q_len_per_req or 1)
    return operands.attend(call, spans_of(offsets), causal=True)
