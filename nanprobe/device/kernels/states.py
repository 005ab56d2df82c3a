"""Scans recurrent state, before the forward and after a prefill. See `device/states.py`.

The shapes are fixed for a worker's life, and no other argument selects a variant.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.words import clamp

if TYPE_CHECKING:
    from nanprobe.device.states import Requests, StateSurvey, Store

_TILE = tl.constexpr(2048)


def scan_states_before(
    survey: StateSurvey,
    stores: Sequence[Store],
    requests: Requests,
    first: int,
    kept_layer: int,
    kept: range,
) -> None:
    shape = survey.shape
    with torch.cuda.device_of(survey.words):
        before_kernel[shape.state[0] + 1, requests.total - first + 1, len(stores)](
            *(survey.words, survey.findings, survey.kept_starts),
            *(survey.kept_state, survey.kept_conv),
            *(requests.seq_lens, requests.query_starts, requests.accepted, requests.accepted_at),
            *(first, requests.total, requests.mapped_slots, kept_layer, kept.start, len(kept)),
            *_sizes(survey),
            *(*shape.conv, shape.bytes, layout.FINGERPRINT),
        )


def scan_states_after(
    survey: StateSurvey,
    store: Store,
    layer: int,
    requests: Requests,
    first: int,
    peaks: torch.Tensor,
) -> None:
    with torch.cuda.device_of(survey.words):
        after_kernel[survey.shape.state[0], requests.total - first](
            *(survey.words, survey.findings, peaks, requests.query_starts),
            *(layer, first, len(peaks), *_sizes(survey), layout.FINGERPRINT),
        )


def _sizes(survey: StateSurvey) -> tuple[int, int, int]:
    return survey.findings.shape[1], survey.shape.state[0], math.prod(survey.shape.state[1:])


@triton.jit(
    do_not_specialize=["first", "count", "mapped", "kept_layer", "first_kept", "kept_count"],
    do_not_specialize_on_alignment=[
        *("seq_lens", "query_starts", "accepted", "accepted_at"),
        # A store that is wider than its load would go by way of shared memory.
        *("kept_state", "kept_conv"),
    ],
)
def before_kernel(
    all_words: tl.tensor,
    all_findings: tl.tensor,
    kept_starts: tl.tensor,
    kept_state: tl.tensor,
    kept_conv: tl.tensor,
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    accepted: tl.tensor,
    accepted_at: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    mapped: tl.tensor,
    kept_layer: tl.tensor,
    first_kept: tl.tensor,
    kept_count: tl.tensor,
    most_requests: tl.constexpr,
    heads: tl.constexpr,
    cell: tl.constexpr,
    history: tl.constexpr,
    channels: tl.constexpr,
    entry_bytes: tl.constexpr,
    fingerprint: tl.constexpr,
) -> None:
    """The grid is the heads and then the convolution, the requests and one more, and the layers."""
    part, request, layer = tl.program_id(0), first + tl.program_id(1), tl.program_id(2)
    words, width = all_words + layer * layout.STORE_WORDS, layout.STATE_PEAKS + heads
    findings = all_findings + layer * most_requests * width
    kept_count = tl.where(layer == kept_layer, kept_count, 0)
    if request < count:
        length = tl.load(seq_lens + request)
        has_context = length > tl.load(query_starts + request + 1) - tl.load(query_starts + request)
        skipped = tl.maximum(tl.load(accepted + tl.load(accepted_at + request)) - 1, 0)
        entry = (request - first_kept).to(tl.int64)
        keeps, top = (entry >= 0) & (entry < kept_count), tl.full((), -1, tl.int32)
        if part < heads:
            slot = _slot(words, request, length, skipped, mapped, has_context)
            if slot > 0:
                source = _head(words, kept_state, slot, part, cell)
                target = _entry(kept_state, entry, entry_bytes) + part * cell
                top = _peak(source, 1, cell, target, keeps)
            tl.store(findings + request * width + layout.STATE_PEAKS + part, top)
        else:
            slot = _slot(words, request, length, 0, mapped, has_context)
            if (slot > 0) & (skipped + history <= tl.load(words + layout.CONV_TOKENS)):
                conv = tl.load(words + layout.CONV_AT).to(kept_conv.dtype)
                conv += slot * tl.load(words + layout.CONV_STRIDES)
                hop = tl.load(words + layout.CONV_STRIDES + 1)
                step = tl.load(words + layout.CONV_STRIDES + 2)
                for token in tl.static_range(history):
                    row = _entry(kept_conv, entry, entry_bytes) + token * channels
                    found = _peak(conv + (skipped + token) * hop, step, channels, row, keeps)
                    top = tl.maximum(top, found)
            tl.store(findings + request * width + layout.CONV_PEAK, top)
    elif part == 0:  # what every request needs, scanned or not
        for start in range(0, most_requests + 1, _TILE):
            each = start + tl.arange(0, _TILE)
            lengths = tl.load(seq_lens + each, mask=each < count, other=0)
            slots = _slot(words, each, lengths, 0, mapped, each < count)
            rows, exists = findings + each * width, each < most_requests
            tl.store(rows + layout.STATE_SLOT, slots.to(tl.int32), mask=exists)
            tl.store(rows + layout.SCANNED_AT, tl.where(each >= first, lengths, 0), mask=exists)
            starts = kept_starts + layer * (most_requests + 1) + each
            tl.store(starts, clamp(each - first_kept, 0, kept_count), mask=each <= most_requests)


@triton.jit(
    do_not_specialize=["layer", "first", "rows"],
    do_not_specialize_on_alignment=["peaks", "query_starts"],
)
def after_kernel(
    all_words: tl.tensor,
    findings: tl.tensor,
    peaks: tl.tensor,
    query_starts: tl.tensor,
    layer: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    most_requests: tl.constexpr,
    heads: tl.constexpr,
    cell: tl.constexpr,
    fingerprint: tl.constexpr,
) -> None:
    head, request = tl.program_id(0), first + tl.program_id(1)
    own = findings + (layer * most_requests + request) * (layout.STATE_PEAKS + heads)
    slot, row = tl.load(own + layout.STATE_SLOT), tl.load(query_starts + request + 1) - 1
    if (slot > 0) & (row >= 0) & (row < rows):
        source = _head(all_words + layer * layout.STORE_WORDS, peaks, slot, head, cell)
        top = _peak(source, 1, cell, peaks, row < 0)  # which copies nothing
        tl.store(peaks + row * heads + head, top.to(peaks.dtype.element_ty))


@triton.jit
def _slot(
    words: tl.tensor,
    request: tl.tensor,
    length: tl.tensor,
    skipped: tl.tensor,
    mapped: tl.tensor,
    is_wanted: tl.tensor,
) -> tl.tensor:
    """Look a slot up, or give 0, the null slot, for one that cannot be read."""
    column = tl.maximum(length - 1, 0) // tl.load(words + layout.TOKENS_PER_SLOT) + skipped
    table = tl.load(words + layout.SLOT_TABLE_AT).to(tl.pointer_type(tl.int32))
    entry = table + request * tl.load(words + layout.SLOT_TABLE_STRIDE) + column
    is_inside = is_wanted & (column < tl.load(words + layout.SLOT_TABLE_COLUMNS))
    slot = tl.load(entry, mask=is_inside, other=0).to(tl.int64)
    return tl.where((slot > 0) & (slot < tl.load(words + layout.SLOTS)) & (slot < mapped), slot, 0)


@triton.jit
def _head(
    words: tl.tensor, like: tl.tensor, slot: tl.tensor, head: tl.tensor, cell: tl.constexpr
) -> tl.tensor:
    states = tl.load(words + layout.STATE_AT).to(like.dtype)
    return states + slot * tl.load(words + layout.STATE_STRIDE) + head * cell


@triton.jit
def _entry(kept: tl.tensor, entry: tl.tensor, entry_bytes: tl.constexpr) -> tl.tensor:
    return kept + entry * (entry_bytes * 8 // kept.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _peak(
    source: tl.tensor, step: tl.tensor, size: tl.constexpr, target: tl.tensor, keeps: tl.tensor
) -> tl.tensor:
    """Give the largest sign-masked bits of `size` integers, and copy them if `keeps`."""
    magnitude: tl.constexpr = (1 << source.dtype.element_ty.primitive_bitwidth - 1) - 1
    tops = tl.zeros((_TILE,), tl.int32)
    for start in range(0, size, _TILE):
        index = start + tl.arange(0, _TILE)
        bits = tl.load(source + index * step, mask=index < size, other=0)
        tl.store(target + index, bits, mask=(index < size) & keeps)
        tops = tl.maximum(tops, bits.to(tl.int32) & magnitude)
    return tl.max(tops)
