"""Replays vLLM's top-k/top-p, and takes the token ids out of a snapshot that is to be shared."""

import random
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.operations.common import standalone
from nanprobe.operations.common.call import Call, Kernel, Launch, integer
from nanprobe.operations.common.replay import (
    CONTIGUOUS,
    REQUEST_ALONE,
    WIDER_DTYPE,
    ZERO_PADDING,
    Replay,
    contiguous,
    request_alone,
)
from nanprobe.operations.common.rows import Part, gather
from nanprobe.operations.sampler import SAMPLER
from nanprobe.operations.sampler.reference import (
    History,
    Parameters,
    parameters_of,
    rebuild,
    unmodelled,
)
from nanprobe.operations.spec import Release

_MOST_ROWS = 1 << 16
_LOGITS = ("output", "input", "unfiltered")
_WITHOUT_IDS = ("logprobs", "drawn_logit", "slots", "positions", "ranks")
_NOT_IDS = ("biases",)
_PARAMETERS = {each.name for each in fields(Parameters)}
_MAX_VOCABULARY = 1 << 22
_WITHOUT_USER_DATA = ("temperature", "top_k", "top_p", "min_p")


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
    """Rebuild the kernel's input, which it overwrote. The output gives the layout and gaps."""
    output = snapshot.operand("output")
    if snapshot.operand("input").aliases(output):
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
    """Patch what vLLM's kernel needs in order to run on a CPU, with TRITON_INTERPRET=1."""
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


def _request_alone(snapshot: Snapshot, record: Record) -> Snapshot | None:
    """Skip strided logits. One row has no row stride, so this would cure what `contiguous` does."""
    return None if contiguous(snapshot, record) else request_alone(snapshot, record)


def _owners(snapshot: Snapshot) -> list[int]:
    slots = snapshot.tensors.get("slots")
    return slots.tensor.unique_consecutive(return_inverse=True)[1].tolist() if slots else []


def _drop_other_requests(snapshot: Snapshot, parts: Sequence[Part], padding: int) -> None:
    if slots := snapshot.tensors.get("slots"):
        kept = set(map(str, slots.tensor.tolist()))
        by_slot = snapshot.scalar("parameters")
        snapshot.scalars["parameters"] = {slot: by_slot[slot] for slot in by_slot if slot in kept}
        snapshot.scalars["rows"] = snapshot.live_rows + padding


def _without_token_lists(snapshot: Snapshot) -> Snapshot:
    by_slot = {
        slot: {name: given[name] for name in _WITHOUT_USER_DATA if name in given}
        for slot, given in snapshot.scalars.get("parameters", {}).items()
    }
    return replace(snapshot, scalars=snapshot.scalars | {"parameters": by_slot})


def _without_earlier_stages(snapshot: Snapshot) -> Snapshot:
    """Give top-k/top-p the random logits themselves. The output has their layout."""
    if not snapshot.scalars.get("filtered"):
        return snapshot
    output = snapshot.operand("output")
    rows = torch.arange(len(output.tensor))
    logits = {
        name: replace(output, tensor=gather(output.tensor, rows), role=SAMPLER.operand(name).role)
        for name in ("input", "unfiltered")
    }
    by_slot = {
        slot: {name: given[name] for name in ("top_k", "top_p") if name in given}
        for slot, given in snapshot.scalar("parameters").items()
    }
    scalars = snapshot.scalars | {"parameters": by_slot}
    return replace(snapshot, tensors=snapshot.tensors | logits, scalars=scalars)


def shuffle_vocabulary(snapshot: Snapshot) -> Snapshot:
    """Hide the token ids in a snapshot, and leave it fit to replay.

    The parameters list ids, and the logits give them away too: the columns that a mask spares are
    the allowed tokens. But no stage cares how tokens are numbered, so they are renumbered at
    random, and the key is thrown away. This works in place, which keeps strides and aliasing.
    Whatever it does not recognise is left out.
    """
    logits = {name: snapshot.tensors[name].tensor for name in _LOGITS if name in snapshot.tensors}
    logits = {name: tensor for name, tensor in logits.items() if _can_shuffle(tensor)}
    width = next((tensor.shape[1] for tensor in logits.values()), 0)
    logits = {name: tensor for name, tensor in logits.items() if tensor.shape[1] == width}
    new_ids = _one_cycle(width)
    columns = torch.tensor(new_ids, dtype=torch.int64).argsort()
    # All are read before any is written, since two may share their memory.
    moved = {name: as_integers(tensor)[:, columns] for name, tensor in logits.items()}
    for name, values in moved.items():
        as_integers(logits[name]).copy_(values)
    tensors = {n: s for n, s in snapshot.tensors.items() if n in logits or n in _WITHOUT_IDS}
    sampled = snapshot.tensors.get("sampled")
    if sampled and sampled.tensor.dtype not in FLOATS and sampled.tensor.numel() <= width:
        ids = torch.tensor(_renumber(sampled.tensor.long().tolist(), new_ids), dtype=torch.int64)
        tensors["sampled"] = replace(sampled, tensor=ids.to(sampled.tensor.dtype))
    scalars = {k: v for k, v in snapshot.scalars.items() if not isinstance(v, list | dict)}
    if isinstance(by_slot := snapshot.scalars.get("parameters"), dict):
        scalars["parameters"] = {
            slot: _parameters(given, new_ids)
            for slot, given in by_slot.items()
            if isinstance(given, dict)
        }
    omitted = [*snapshot.omitted, *(name for name in snapshot.tensors if name not in tensors)]
    return replace(snapshot, tensors=tensors, scalars=scalars, omitted=omitted)


def _can_shuffle(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[1] <= _MAX_VOCABULARY and 0 not in tensor.stride()


def _one_cycle(count: int) -> list[int]:
    """Shuffle the numbers below `count` so that none keeps its place."""
    order = list(range(count))
    random.SystemRandom().shuffle(order)
    following = dict(zip(order, order[1:] + order[:1], strict=True))
    return [following[old] for old in range(count)]


def _parameters(given: dict[str, Any], new_ids: list[int]) -> dict[str, Any]:
    return {
        name: _renumber(value, new_ids) if type(value) is list and name not in _NOT_IDS else value
        for name, value in given.items()
        if name in _PARAMETERS
    }


def _renumber(ids: Any, new_ids: list[int]) -> Any:
    """Renumber token ids. An id outside the vocabulary stays outside it."""
    if isinstance(ids, list):
        return [_renumber(each, new_ids) for each in ids]
    return new_ids[ids] if type(ids) is int and 0 <= ids < len(new_ids) else -1


_kernel = partial(Kernel, find_device=standalone.find_device_for_triton)
REPLAYS = {
    SAMPLER: Replay(
        kernels=[
            _kernel("TRITON", partial(top_k_top_p_call, triton_top_k_top_p), recorded_as=".*"),
            _kernel("PYTORCH", partial(top_k_top_p_call, pytorch_top_k_top_p)),
        ],
        what_ifs=(
            ZERO_PADDING,
            CONTIGUOUS,
            replace(WIDER_DTYPE, edit=lambda *_: None),  # it works in float32, whatever it is given
            replace(REQUEST_ALONE, edit=_request_alone),
        ),
        owners=_owners,
        reindex=_drop_other_requests,
        randomize=_without_token_lists,
        simplify=_without_earlier_stages,
        redact=shuffle_vocabulary,
        redaction_note="Its vocabulary is shuffled, so its token ids are not the model's.",
    )
}
