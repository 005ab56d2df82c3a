"""Holds operands while a graph is captured, so that many sites share one scan.

A reference keeps an operand's memory from the allocator, but not from a kernel that writes it in
place. So the forward is first rehearsed outside a graph, to see which operands stay intact.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanprobe.device import layout, operands
from nanprobe.device.arguments import Arguments
from nanprobe.device.ledger import Buffers
from nanprobe.device.table import Table, describe
from nanprobe.numerics.formats import FLOATS, as_integers

HELD_BYTES = 32 << 20  # the most that one scan keeps alive
_SHORTEST_RUN = 4  # a table's scan is three launches


class _Cue(NamedTuple):
    """What to do at one launch of the capture."""

    signature: Hashable
    table: Table | None = None  # None if it is not held
    is_last: bool = False  # of its table


@dataclass
class _Seen:
    """One launch of the rehearsal."""

    site: int
    signature: Hashable
    arguments: Arguments
    chunk: int = -1  # what was verified together has one number, and so may share a table
    is_intact: bool = False
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # of each operand
    results: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)  # was; noise


class Rehearsal:
    """Its `take` intercepts one forward's launches, which still run. It waits for the device.

    The forward must serve no request, since its sites' results are replaced with noise. A dummy
    batch gives rows of zeros, which a multiplication or a sum in place would leave as they are.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._seen: list[_Seen] = []
        self._unverified: list[_Seen] = []
        self._storages: dict[int, int] = {}  # the sizes of those that `_unverified` keeps alive
        self._owners: dict[tuple[int, int], _Seen] = {}  # by an operand's code and address
        self._chunks = itertools.count()
        self._streams: list[Any] = []
        self.held_bytes = 0  # the most at any time

    @property
    def overwritten(self) -> set[int]:
        """The sites that have an operand which did not stay intact."""
        return {each.site for each in self._seen if each.chunk >= 0 and not each.is_intact}

    def finish(self) -> "Holder":
        """Plan a capture of the same forward. A launch that is not held ends the run before it."""
        self._verify()
        launches = Counter(each.site for each in self._seen)

        def run_of(each: _Seen) -> int:
            # A site that runs again reads a cache that has changed since its first launch.
            can_hold = each.is_intact and launches[each.site] == 1 and len(self._streams) == 1
            return each.chunk if can_hold else -1

        cues: list[_Cue] = []
        for chunk, members in itertools.groupby(self._seen, run_of):
            run, table = list(members), None
            if chunk >= 0 and len(run) >= _SHORTEST_RUN:
                table = Table(self._buffers, [each.arguments for each in run])
            cues += [_Cue(each.signature, table, each is run[-1]) for each in run]
        return Holder(self._buffers, cues)

    def take(self, tensors: Sequence[Tensor], codes: Sequence[int], call: Sequence[int]) -> bool:
        signature = _signature(tensors, codes, call)
        arguments, tensors = describe(tensors, codes, call, self._buffers.arena.nbytes)
        self._seen.append(seen := _Seen(call[layout.SITE], signature, arguments))
        if (stream := _current_stream(self._buffers)) not in self._streams:
            self._streams.append(stream)
        given = [pair for pair in zip(tensors, codes, strict=True) if pair[0].numel()]
        own = [(tensor, code) for tensor, code in given if not _outlives_the_step(code)]
        storages = {
            each.data_ptr(): each.nbytes() for each in (t.untyped_storage() for t, _ in own)
        }
        # Only a probe can tell that a row has no candidate.
        if sum(storages.values()) > HELD_BYTES or layout.CANDIDATES in map(_rule, codes):
            return False
        if sum((self._storages | storages).values()) > HELD_BYTES:
            self._verify()
        self._storages |= storages
        self.held_bytes = max(self.held_bytes, sum(self._storages.values()))

        for tensor, code in own:
            # A buffer that layers share may get the same dummy values from each.
            if (earlier := self._owners.get((code, tensor.data_ptr()), seen)) is not seen:
                earlier.is_intact = False
            self._owners[code, tensor.data_ptr()] = seen
        self._unverified.append(seen)
        results = [tensor for tensor, code in own if _is_result(code) and tensor.dtype in FLOATS]
        seen.results = [(each, each.clone(), _noise(each, len(self._seen))) for each in results]
        for tensor, _, noise in seen.results:
            tensor.copy_(noise)
        # A layer's cache is too large to copy, and no later layer writes it.
        small = (tensor for tensor, code in given if not code & layout.CACHED)
        seen.copies = [(tensor, tensor.clone()) for tensor in small]
        seen.is_intact = True
        return False

    def _verify(self) -> None:
        """Compare each operand with its copy, no sooner than the capture will scan it."""
        chunk = next(self._chunks)
        for seen in self._unverified:
            seen.chunk = chunk
            seen.is_intact &= all(torch.equal(*map(as_integers, pair)) for pair in seen.copies)
        for seen in reversed(self._unverified):  # a later site's original may be an earlier's noise
            for tensor, original, noise in seen.results:
                bits = as_integers(tensor)
                bits.copy_(as_integers(original).where(bits == as_integers(noise), bits))
            seen.copies, seen.results = [], []
        self._unverified, self._storages, self._owners = [], {}, {}


class Holder:
    """Its `take` intercepts one capture's launches. Fill its tables once the capture has ended."""

    def __init__(self, buffers: Buffers, cues: Sequence[_Cue]) -> None:
        self.tables = [cue.table for cue in cues if cue.table and cue.is_last]
        self.launches = self.held = 0
        self._buffers, self._cues = buffers, iter(cues)
        self._stream: Any = None
        self._table: Table | None = None
        self._run: list[Arguments] = []
        self._alive: list[Sequence[Tensor]] = []

    def take(self, tensors: Sequence[Tensor], codes: Sequence[int], call: Sequence[int]) -> bool:
        self.launches += 1
        # Not at the scan: a side stream that forked before it could be given that memory at once.
        if not self._run:
            self._alive.clear()
        cue = next(self._cues, _Cue(None))
        stream = _current_stream(self._buffers)
        self._stream = self._stream or stream
        if stream != self._stream or cue.signature != _signature(tensors, codes, call):
            self._cues = iter(())  # the forward has left the path that was rehearsed
            self.finish()
            return False
        if cue.table is None:
            return False
        arguments, alive = describe(tensors, codes, call, self._buffers.arena.nbytes)
        self._table = cue.table
        self._run.append(arguments)
        self._alive.append(alive)
        self.held += 1
        if cue.is_last:
            self.finish()
        return True

    def finish(self) -> None:
        """Scan what is held. The next launch lets it go."""
        run, self._run = self._run, []
        if run and self._table:
            with torch.get_device_module(self._buffers.ledger.device).stream(self._stream):
                self._table.scan(run)


def _signature(tensors: Sequence[Tensor], codes: Sequence[int], call: Sequence[int]) -> Hashable:
    kinds = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
    return *call[: layout.VALUES], *codes, *kinds


def _current_stream(buffers: Buffers) -> Any:
    device = buffers.ledger.device
    return torch.get_device_module(device).current_stream(device)


def _noise(like: Tensor, seed: int) -> Tensor:
    """Make one row of small finite values, without drawing on the engine's random numbers."""
    steps = torch.arange(seed, seed + like.shape[1:].numel(), device=like.device)
    return ((steps % 13 + 1) / 16).view(like.shape[1:]).to(like.dtype)


def _outlives_the_step(code: int) -> bool:
    """Whether an operand is the cache or the step's index of it, which no reference prolongs."""
    return _keep(code) < layout.WHOLE or bool(code & layout.CACHED)


def _is_result(code: int) -> bool:
    return bool(_rule(code)) and operands.field(code, layout.FLAG_SHIFT) == layout.BAD_OUTPUT


def _keep(code: int) -> int:
    return operands.field(code, layout.KEEP_SHIFT)


def _rule(code: int) -> int:
    return operands.field(code, layout.RULE_SHIFT)
