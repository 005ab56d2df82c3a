"""Moves bytes into the arena."""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.scan import TILE_BYTES, in_tile, tile
from nanprobe.device.kernels.words import View, integer, slot_of, stride_bytes

_TILE_ROWS = tl.constexpr(8)
_TILE_COLUMNS = tl.constexpr(128)


@triton.jit
def aligned(size: tl.tensor) -> tl.tensor:
    return (size + 15) & -16


@triton.jit(noinline=True)
def copy_rows(
    target: tl.tensor, source: tl.tensor, rows: tl.tensor, stride: tl.tensor, run: tl.tensor
) -> None:
    """Pack `rows` runs of `run` bytes, which lie `stride` apart."""
    if (rows == 1) | (stride == run):
        vectors = tl.where((target | source) & 15 == 0, rows * run >> 4, 0)
        _copy_vectors(target, source, vectors)
        target, source, size = (
            target + vectors * 16,
            source + vectors * 16,
            rows * run - vectors * 16,
        )
        words = tl.where((target | source) & 7 == 0, size >> 3, 0)
        _copy_flat(target, source, words, tl.int64)
        _copy_flat(target + words * 8, source + words * 8, size - words * 8, tl.int8)
    elif (target | source | stride | run) & 7 == 0:
        _copy_tiles(target, source, rows, stride >> 3, run >> 3, tl.int64)
    else:
        _copy_tiles(target, source, rows, stride, run, tl.int8)


@triton.jit
def copy_part(
    target: tl.tensor,
    source: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    run: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
) -> None:
    """One program's part of `copy_rows`: some of the rows, or a stretch of the only one."""
    if rows == 1:
        size = tl.cdiv(run, parts * TILE_BYTES) * TILE_BYTES
        target, source = target + part * size, source + part * size
        run = tl.minimum(size, run - part * size)
    else:
        count = tl.cdiv(rows, parts)
        target, source = target + part * count * run, source + part * count * stride
        rows = tl.minimum(count, rows - part * count)
    if (rows > 0) & (run > 0):
        copy_rows(target, source, rows, stride, run)


@triton.jit
def copy_mapped(
    target: tl.tensor,
    view: View,
    start: tl.tensor,
    stop: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
) -> None:
    """Gather one program's part of rows `start` to `stop` of a mapped operand."""
    size, choices = stride_bytes(view, 1), view[layout.SIZES + 1]
    while part < (stop - start) * choices:
        slot = slot_of(view, start * choices + part)
        if slot >= 0:
            source = view[layout.ADDRESS] + slot * size
            copy_rows(target + part * size, source, integer(1), size, size)
        else:
            _clear(target + part * size, size)
        part += parts


@triton.jit
def _clear(target: tl.tensor, size: tl.tensor) -> None:
    lanes = tl.arange(0, _TILE_COLUMNS)
    at = integer(0)
    while at < size:
        tl.store(target.to(tl.pointer_type(tl.int8)) + at + lanes, 0, mask=at + lanes < size)
        at += _TILE_COLUMNS


@triton.jit
def _copy_vectors(target: tl.tensor, source: tl.tensor, vectors: tl.tensor) -> None:
    while vectors > 0:
        inside = in_tile(vectors)
        tl.store(tile(target), tl.load(tile(source), mask=inside), mask=inside)
        source += TILE_BYTES
        target += TILE_BYTES
        vectors -= TILE_BYTES // 16


@triton.jit
def _copy_flat(target: tl.tensor, source: tl.tensor, count: tl.tensor, unit: tl.constexpr) -> None:
    lanes = tl.arange(0, _TILE_ROWS * _TILE_COLUMNS)
    at = integer(0)
    while at < count:
        inside = lanes < tl.minimum(count - at, _TILE_ROWS * _TILE_COLUMNS).to(tl.int32)
        data = tl.load(source.to(tl.pointer_type(unit)) + at + lanes, mask=inside)
        tl.store(target.to(tl.pointer_type(unit)) + at + lanes, data, mask=inside)
        at += _TILE_ROWS * _TILE_COLUMNS


@triton.jit
def _copy_tiles(
    target: tl.tensor,
    source: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    run: tl.tensor,
    unit: tl.constexpr,
) -> None:
    top = integer(0)
    while top < rows:
        row = top + tl.arange(0, _TILE_ROWS)[:, None]
        left = integer(0)
        while left < run:
            column = left + tl.arange(0, _TILE_COLUMNS)[None, :]
            inside = (row < rows) & (column < run)
            data = tl.load(source.to(tl.pointer_type(unit)) + row * stride + column, mask=inside)
            tl.store(target.to(tl.pointer_type(unit)) + row * run + column, data, mask=inside)
            left += _TILE_COLUMNS
        top += _TILE_ROWS
