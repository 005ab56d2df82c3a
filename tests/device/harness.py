"""Drives the probe op directly, and has the plain oracle that it is held against."""

import functools

import torch

from nanprobe.device import layout, ops
from nanprobe.device.arena import drain, drain_healthy
from nanprobe.device.ledger import UNLIMITED, Buffers, decode_peaks, read_hits, site_words
from nanprobe.device.link import HostLink
from nanprobe.device.operands import OperandTable, field
from nanprobe.device.table import Table, describe
from nanprobe.incident import Role
from nanprobe.numerics.formats import as_integers
from nanprobe.operations.dense import MODULE
from nanprobe.operations.spec import Keep, Operand, Scan
from nanprobe.tracer.site import Site

OPERANDS = OperandTable(
    [
        Operand("output", Role.OUTPUT, Keep.HEADS, Scan.FINITE),
        Operand("masked", Role.OUTPUT, Keep.ROWS, Scan.MASKED),
        Operand("logits", Role.OUTPUT, Keep.ROWS, Scan.CANDIDATES),
        Operand("input", Role.INPUT, Keep.HEADS, Scan.FINITE),
        Operand("hazard", Role.CACHE, Keep.WHOLE, Scan.HAZARD),
        Operand("k", Role.INPUT, Keep.KEYS),
        Operand("v", Role.INPUT, Keep.KEYS),
        Operand("query_starts", Role.INDEX, Keep.QUERY_STARTS),
        Operand("key_starts", Role.INDEX, Keep.KEY_STARTS),
        Operand("cache", Role.CACHE, Keep.PAGES),
        Operand("table", Role.INDEX, Keep.TABLE),
        Operand("lengths", Role.INDEX, Keep.LENGTHS),
    ]
)
_link = functools.cache(HostLink)


class Bench:
    """With `holds`, launches gather in one table until something is read, or a site recurs."""

    def __init__(
        self, kernels, device, arena_bytes=1 << 20, sites=3, rows=64, simulation=None, holds=False
    ):
        self.device, self.simulation, self.holds = device, simulation, holds
        self._held = {}
        self.buffers = Buffers(device, kernels, sites, [rows] * layout.SPACES, arena_bytes)
        self.sites = [Site(f"site{n}", MODULE, "", operands=OPERANDS) for n in range(sites)]
        for index, site in enumerate(self.sites):
            site.bind(index, self.buffers)

    def begin(self, live, step=1, generation=1, mapped_blocks=UNLIMITED, ticket=0):
        self.settle().buffers.begin(step, generation, [live] * layout.SPACES, mapped_blocks, ticket)
        return self

    def flag(self, *flags):
        page = self.settle().buffers.ledger.cpu().clone()
        self.buffers.set_flags(flags, page, page.numpy())
        return self

    def probe(self, site=0, row_base=0, values=(), **tensors):
        moved = {name: self._move(tensor) for name, tensor in tensors.items()}
        with ops.intercepted(self._take):
            self.sites[site].probe(moved, row_base, values)
        return self._checked()

    def settle(self):
        held, self._held = self._held, {}
        if launches := [arguments for arguments, _ in held.values()]:
            table = Table(self.buffers, launches)
            table.scan(launches)  # which does nothing yet
            table.fill()
            table.scan(launches)
            assert not table.words[layout.ENTRIES + len(launches) * layout.ENTRY_WORDS :].any()
        return self._checked()

    def _take(self, tensors, codes, call):
        can_hold = self.holds and all(
            field(code, layout.RULE_SHIFT) != layout.CANDIDATES for code in codes
        )
        if call[layout.SITE] in self._held or not can_hold:
            self.settle()
        if can_hold:
            self._held[call[layout.SITE]] = describe(
                tensors, codes, call, self.buffers.arena.nbytes
            )
        return can_hold

    def _checked(self):
        if self.simulation and self.simulation.errors:
            raise self.simulation.errors.pop()
        return self

    def _move(self, tensor):
        storage = tensor.untyped_storage().to(device=self.device)
        empty = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    @property
    def page(self):
        return self.settle().buffers.ledger.cpu().numpy()

    def hits(self):
        return [(hit.site, hit.rows.tolist(), hit.flags) for hit in read_hits(self.page)]

    def took_arena(self):
        return any(hit.generation for hit in read_hits(self.page))

    def peaks(self):
        return decode_peaks(site_words(self.page, len(self.sites))[:, layout.SITE_PEAK]).tolist()

    def orders(self):
        return site_words(self.page, len(self.sites))[:, layout.SITE_ORDER].tolist()

    def capture(self):
        return drain(self._at_rest().arena, _link(self.device), OPERANDS)

    def borrowed(self, generation=1):
        return drain_healthy(self._at_rest(), _link(self.device), OPERANDS, generation)

    def _at_rest(self):
        """A drain has a stream of its own, so it would not wait for the probes."""
        self.settle().buffers.ledger.cpu()
        return self.buffers


def bad_rows(tensor, name="output"):
    """The oracle: torch's own reading of each value, and none of nanprobe's bit tricks."""
    values = tensor.double().reshape(len(tensor), -1)
    bad = ~values.isfinite()
    if name in ("masked", "logits"):
        bad &= ~values.isneginf()
    rows = bad.any(1)
    if name == "logits":
        rows |= values.isneginf().all(1)
    return rows.nonzero()[:, 0].tolist()


def same_bits(left, right):
    return left.dtype == right.dtype and torch.equal(as_integers(left), as_integers(right))


def with_nan(tensor, *index):
    tensor[index] = torch.nan
    return tensor
