"""The kernels' arguments for one probe: its words, tagged, and how its scans are shared out.

A mixed step launches several probes in each layer, and all layers have the same shapes. So all
but the addresses is worked out once, and kept under the operands' signature.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from nanprobe.device import layout
from nanprobe.device.launch import arrange, describe, has_contiguous_rows, split_map, with_rows
from nanprobe.device.operands import field

Words = tuple[int, ...]
_TAG, _STEP = layout.TAG, layout.OPERAND_WORDS
_MOST_FORMS = 1024


class Arguments(NamedTuple):
    call: Words
    shares: Words
    operands: Words
    programs: int  # of the scan that has the most
    scans: int


class _Form(NamedTuple):
    """What launches with one signature have in common."""

    order: list[int]  # the operands' positions among the caller's tensors
    call_tail: Words
    shares: Words
    operands: list[int]
    programs: int
    scans: int
    is_mapped: bool


class Describer:
    """`most_programs` is for one scan. With `by_row`, no share runs across rows."""

    def __init__(self, most_programs: int = layout.MAX_PROGRAMS, *, by_row: bool = False) -> None:
        self._most_programs, self._by_row = most_programs, by_row
        self._forms: dict[Hashable, _Form] = {}

    def __call__(
        self, tensors: Sequence[torch.Tensor], codes: Sequence[int], call: Sequence[int], room: int
    ) -> tuple[Arguments, Sequence[torch.Tensor]]:
        """Also returns the tensors that the addresses are of, since reshaping one may copy it."""
        addresses = [tensor.data_ptr() for tensor in tensors]
        kinds = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
        key = *kinds, *codes, *map(addresses.index, addresses), len(call), room
        if (form := self._forms.get(key)) is None:
            if any(not 0 < tensor.dim() <= layout.MAX_DIMS for tensor in tensors):
                return self([with_rows(tensor) for tensor in tensors], codes, call, room)
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._form(tensors, codes, call, room)
        order, call_tail, shares, words, programs, scans, is_mapped = form
        words, stop = words.copy(), len(order) * _STEP
        words[layout.ADDRESS : stop : _STEP] = [addresses[at] << 1 | _TAG for at in order]
        offsets = [tensors[at].storage_offset() << 1 | _TAG for at in order]
        words[layout.OFFSET : stop : _STEP] = offsets  # type: ignore[assignment]
        if is_mapped:
            words[layout.MAP_SLOTS], words[layout.MAP_ADDRESS] = tagged(
                [len(tensors[0]), addresses[1]]
            )
        return Arguments(tagged(call) + call_tail, shares, tuple(words), programs, scans), tensors

    def _form(
        self, tensors: Sequence[torch.Tensor], codes: Sequence[int], call: Sequence[int], room: int
    ) -> _Form:
        plain, plain_codes, places = split_map(tensors, codes)
        launch = arrange(plain, plain_codes)
        positions = {id(tensor): at for at, tensor in reversed([*enumerate(tensors)])}
        order = [positions[id(tensor)] for tensor in launch.tensors]
        is_mapped = places is not None and order[:1] == [0]
        shares: list[int] = []
        operands: list[int] = []
        programs = 0
        for at, (tensor, code) in enumerate(zip(launch.tensors, launch.codes, strict=True)):
            shape: Words = tensor.shape
            strides = tensor.stride()
            if places is not None and is_mapped and at == 0:
                (rows, choices), width, code = places.shape, shape[1], code | layout.MAPPED
                shape, strides = (rows, choices, width), (choices * width, width, 1)
            meta, limit, geometry = describe(code, tensor.dtype, shape, strides)
            operands += (0, meta, limit, 0, *geometry)
            if at < launch.scans:
                words, count = self._share_out(meta, shape, strides, is_first=at == 0)
                shares, programs = shares + words, max(programs, count)
        shares += [0] * (layout.MAX_SCANS * layout.SHARE_WORDS - len(shares))
        operands += [0] * (layout.MAX_OPERANDS * layout.OPERAND_WORDS - len(operands))
        tail = tagged(launch.call_words(call, room)[len(call) :])
        return _Form(
            order, tail, tagged(shares), [*tagged(operands)], programs, launch.scans, is_mapped
        )

    def _share_out(
        self, meta: int, shape: Words, strides: Words, *, is_first: bool
    ) -> tuple[list[int], int]:
        """Give one scan's words, and the number of its programs.

        While there are programs enough, each stays within a row, so a bad one need not read its
        share again to find the row. Beyond that, a share is a multiple of what is loaded at once.
        """
        rows, columns, width = shape[0], math.prod(shape[1:]), field(meta, layout.WIDTH_SHIFT)
        has_gaps = rows > 1 and strides[0] != columns
        hop = (strides[0] if has_gaps else columns) * width
        has_vectors = has_contiguous_rows(shape, strides) and width <= 4
        has_vectors &= (columns * width | hop) % 16 == 0 and not meta & layout.MAPPED
        needs_candidate = field(meta, layout.RULE_SHIFT) == layout.CANDIDATES
        if self._by_row or needs_candidate or rows <= self._most_programs:
            is_fast = has_vectors or meta & layout.PACKED
            unit = layout.TILE_BYTES // width if is_fast else layout.GATHERED
            most = max(1, self._most_programs // max(rows, 1))
            shift = min((-(-columns // unit) - 1).bit_length(), most.bit_length() - 1)
            shift *= is_first or not needs_candidate  # the ledger has tallies for one scan
            share = -(-columns >> shift) + 15 & -16
            return [columns, share, hop * has_vectors, shift], rows << shift
        has_vectors &= not has_gaps
        unit = layout.TILE_BYTES // width
        if not (has_vectors or meta & layout.PACKED):
            unit = layout.GATHERED
        elif has_gaps:
            unit = min(unit, columns)  # a load ends where its row does
        share = unit * -(-rows * columns // (unit * self._most_programs))
        return [columns, share, hop * has_vectors, layout.ACROSS_ROWS], -(-rows * columns // share)


def tagged(words: Iterable[int]) -> Words:
    """The tag flips its bits, since a negative word has the upper one set already."""
    return tuple([word << 1 ^ _TAG for word in words])


def untagged(words: Iterable[int]) -> list[int]:
    return [(word ^ _TAG) >> 1 for word in words]
