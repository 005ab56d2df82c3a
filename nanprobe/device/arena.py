"""Reads a host copy of the arena back into tensors."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from nanprobe.device import layout
from nanprobe.device.ledger import Buffers
from nanprobe.device.link import HostLink
from nanprobe.device.operands import OperandTable, field
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Source
from nanprobe.numerics.formats import DTYPES
from nanprobe.numerics.strides import overlapping, span, span_bytes, strided_view
from nanprobe.operations.spec import Keep, Scan

_AXES = {Keep.ROWS: "rows", Keep.HEADS: "rows", Keep.KEYS: "keys", Keep.PAGES: "blocks"}


@dataclass(frozen=True)
class ArenaCopy:
    """What one launch copied."""

    site: int
    step: int
    generation: int
    row_base: int
    live_rows: int
    values: list[int]
    tensors: dict[str, Saved]
    omitted: list[str]  # operands of which nothing was kept
    omissions: list[str]  # in words; empty if everything was kept
    bad_block_ids: int


def drain(arena: torch.Tensor, link: HostLink, table: OperandTable) -> ArenaCopy:
    """Copy the used part of the arena to the host. The arena must be taken, and so at rest."""
    return _parse(*_read(arena, link), table)


def drain_healthy(
    buffers: Buffers, link: HostLink, table: OperandTable, generation: int
) -> ArenaCopy | None:
    """Read a healthy call from the arena. Return None if a hit has overwritten it.

    A hit raises TAKEN before it writes a byte, so that word is read last.
    """
    header, data = _read(buffers.arena, link)
    taken = link.read(buffers.ledger[layout.TAKEN :][:1].view(torch.uint8)).view(torch.int64)
    return _parse(header, data, table) if taken[0] < generation else None


def _read(arena: torch.Tensor, link: HostLink) -> tuple[list[int], torch.Tensor]:
    space = arena.view(torch.uint8)
    header = link.read(space[: layout.HEADER_BYTES]).view(torch.int64).tolist()
    return header, link.read(space[: header[layout.OUT_USED]])


def _parse(header: list[int], data: torch.Tensor, table: OperandTable) -> ArenaCopy:
    tensors: dict[str, Saved] = {}
    addresses: dict[str, int] = {}
    omissions = _narrowing(header)
    omitted: list[str] = []
    bad_block_ids = 0
    for position in range(header[layout.COUNT]):
        words = header[layout.OPERANDS_AT + position * layout.OPERAND_WORDS :]
        at, start, stop, head = header[layout.KEPT + position * layout.KEPT_WORDS :][:4]
        operand, source = table.decode(words[layout.META]), _source(words)
        dtype = DTYPES[field(words[layout.META], layout.DTYPE_SHIFT)]
        saved: dict[str, Any] = {"role": operand.role, "axis": _AXES.get(operand.keep)}
        saved["masked"] = operand.scan in (Scan.MASKED, Scan.CANDIDATES)
        if operand.scan is Scan.HAZARD:  # a part of another operand
            continue
        if not at:
            omitted.append(operand.name)
            omissions.append(f"{operand.name} did not fit in arena_size.")
            continue
        if operand.keep is Keep.PAGES:
            tensor, ids = _pages(data, at, header, dtype, source)
            tensors["block_ids"] = Saved(ids, Role.INDEX)
            bad_block_ids = header[layout.OUT_BAD_IDS]
            if header[layout.OUT_PAGES] + bad_block_ids < header[layout.OUT_PAGES_WANTED]:
                omissions.append(
                    f"{len(ids)} of {header[layout.OUT_PAGES_WANTED]} KV pages fit in the arena. "
                    "Pages with a non-finite value were taken first, then the newest."
                )
        elif head >= 0 and len(source.shape) > 1:
            tensor = _cells(data, at, dtype, source, stop - start, 1)
            saved |= {"first_row": start, "head": head}
        else:
            shape = [stop - start, *source.shape[1:]]
            tensor = strided_view(data, dtype, shape, source.strides if head < 0 else [1], at)
            saved["first_row"] = start
            if head < 0 and tensor.numel() and not words[layout.META] & layout.MAPPED:
                skipped = start * source.strides[0] * dtype.itemsize
                addresses[operand.name] = words[layout.ADDRESS] + skipped
        tensors[operand.name] = Saved(tensor, source=source, **saved)
    _restore_aliasing(tensors, addresses)
    return ArenaCopy(
        site=header[layout.SITE],
        step=header[layout.OUT_STEP],
        generation=header[layout.OUT_GENERATION],
        row_base=header[layout.ROW_BASE],
        live_rows=header[layout.OUT_LIVE],
        values=header[layout.VALUES :][: layout.MAX_VALUES],
        tensors=tensors,
        omitted=omitted,
        omissions=omissions,
        bad_block_ids=bad_block_ids,
    )


def _narrowing(header: list[int]) -> list[str]:
    by_request = header[layout.OUT_REQUEST] >= 0
    kept = {
        layout.ONE_REQUEST: "one request" if by_request else "the rows around one row",
        layout.ONE_HEAD: "one head of one request" if by_request else "one row",
    }.get(header[layout.OUT_SCOPE])
    return [f"The operands were cut down to {kept}."] if kept else []


def _source(words: list[int]) -> Source:
    dims = field(words[layout.META], layout.DIMS_SHIFT)
    shape, strides = words[layout.SIZES :][:dims], words[layout.STRIDES :][:dims]
    offset = 0 if words[layout.META] & layout.MAPPED else words[layout.OFFSET]
    return Source(shape, strides, offset, words[layout.ADDRESS] % 256)


def _cells(
    data: torch.Tensor, at: int, dtype: torch.dtype, source: Source, outer: int, inner: int
) -> torch.Tensor:
    """View saved bytes as a tensor. Its first two axes are packed, and the rest keep their
    strides."""
    cell = span(source.shape[2:], source.strides[2:])
    shape, strides = [outer, inner, *source.shape[2:]], [inner * cell, cell, *source.strides[2:]]
    return strided_view(data, dtype, shape, strides, at)


def _pages(
    data: torch.Tensor, at: int, header: list[int], dtype: torch.dtype, source: Source
) -> tuple[torch.Tensor, torch.Tensor]:
    count = header[layout.OUT_PAGES]
    ids = strided_view(data, torch.int64, [count], [1], header[layout.OUT_IDS_AT])
    pages = _cells(data, at, dtype, source, count, source.shape[1])
    # Requests that share a prefix name the same block, and the device does not look for that.
    places = {block: place for place, block in enumerate(ids.tolist())}
    if len(places) == count:
        return pages, ids
    rows = span_bytes(pages).view(count, -1)[list(places.values())]
    pages = _cells(rows.flatten(), 0, dtype, source, len(places), source.shape[1])
    return pages, torch.tensor(list(places))


def _restore_aliasing(tensors: dict[str, Saved], addresses: dict[str, int]) -> None:
    """Make operands that shared memory on the device share it again."""
    spans = {name: span_bytes(tensors[name].tensor) for name in addresses}
    ranges = {name: (at, at + len(spans[name])) for name, at in addresses.items()}
    for start, stop, names in overlapping(ranges):
        if len(names) == 1:
            continue
        start -= start % 8  # keeps every dtype aligned
        shared = torch.zeros(stop - start, dtype=torch.uint8)
        for name in names:
            old, offset = tensors[name].tensor, addresses[name] - start
            shared[offset : offset + len(spans[name])] = spans[name]
            view = strided_view(shared, old.dtype, old.shape, old.stride(), offset)
            tensors[name] = replace(tensors[name], tensor=view)
