"""vLLM's top-k/top-p."""

from dataclasses import replace

import torch

from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.reference.base import UnavailableError, operand
from nanprobe.reference.sampler import rebuild, unmodelled
from nanprobe.reference.sampler_parameters import Parameters, parameters_of
from nanprobe.reference.sampler_stages import History
from nanprobe.replay.native import standalone
from nanprobe.replay.native.call import Call, Launch, integer
from nanprobe.replay.native.release import Release
from nanprobe.replay.rows import gather

_MOST_ROWS = 1 << 16


def top_k_top_p_call(launch: Launch, snapshot: Snapshot, _: Release) -> Call:
    if not snapshot.scalars.get("filtered"):
        raise UnavailableError("replay calls no stage of the sampler but top-k/top-p")
    call = Call(launch, {}, is_bad=standalone.has_no_candidate)
    logits = snapshot.tensors.get("unfiltered") or _rebuilt(call, snapshot)
    kept, vocabulary = logits.tensor.shape
    # Unfinished prefills at the batch's end are not saved, and vLLM picks a kernel by batch size.
    rows = torch.arange(max(min(integer(snapshot, "rows", kept), _MOST_ROWS), kept))
    padded = gather(logits.tensor, rows.masked_fill(rows >= kept, -1))
    call.add("logits", replace(logits, tensor=padded))
    given = [parameters_of(snapshot, row) if row < kept else Parameters() for row in rows.tolist()]
    top_k = [each.top_k if 0 < each.top_k < vocabulary else vocabulary for each in given]
    if min(top_k) < vocabulary:
        call.add("k", torch.tensor(top_k, dtype=torch.int32))
    if any(each.top_p != 1 for each in given):
        call.add("p", torch.tensor([each.top_p for each in given], dtype=torch.float32))
    return call


def _rebuilt(call: Call, snapshot: Snapshot) -> Saved:
    """The kernel wrote over its logits, so its output gives only their layout and their gaps."""
    output = operand(snapshot, "output")
    if operand(snapshot, "input").aliases(output):
        raise UnavailableError("the kernel overwrote the only copy of its logits")
    logits = gather(output.tensor, torch.arange(len(output.tensor)))
    others: set[str] = set()
    for row in range(len(logits)):
        logits[row] = rebuild(snapshot, row, History()).last
        others.update(unmodelled(snapshot, row))
        if parameters_of(snapshot, row).has_penalties:
            others.add("penalties")
    if others:
        call.notes.append(f"The logits were rebuilt without {' or '.join(sorted(others))}.")
    return replace(output, tensor=logits)


def triton_top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None = None, p: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    if logits.is_cpu:
        adapt_to_interpreter()
    from vllm.v1.sample.ops import topk_topp_sampler

    if not topk_topp_sampler.HAS_TRITON:
        raise ImportError("vLLM has turned Triton off, and would use PyTorch instead")
    return {"output": topk_topp_sampler.apply_top_k_top_p(logits, k, p)}


def adapt_to_interpreter() -> None:
    """What vLLM's kernel needs in order to run on a CPU, with TRITON_INTERPRET=1."""
    import os

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM, finding no GPU, turns Triton off
    from triton.runtime import interpreter
    from vllm.v1.sample.ops import topk_topp_triton

    topk_topp_triton.num_compute_units = lambda *_: 2  # type: ignore[assignment]
    patch = interpreter._patch_lang_core

    class Row(int):  # compiled, the variable of a `tl.range` loop is a tensor
        def to(self, dtype: object) -> int:
            return int(self)

    def patch_range_too(language, *scope):  # type: ignore[no-untyped-def]
        patch(language, *scope)
        plain = language.range
        language.range = lambda *limits, **hints: map(Row, plain(*limits, **hints))

    if patch.__name__ != patch_range_too.__name__:
        interpreter._patch_lang_core = patch_range_too


def pytorch_top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None = None, p: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return {"output": apply_top_k_top_p_pytorch(logits, k, p)}
