"""Turns a step's ledger into hits: for each request, the first site at which it went bad."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import LedgerHit, decode_peaks, read_hits
from nanprobe.tracer.readback.blocks import SpoiltBlocks
from nanprobe.tracer.site import Site, layer_index
from nanprobe.tracer.step import (
    BadNullBlock,
    Examined,
    Hit,
    Poison,
    Step,
    StepBatch,
    in_launch_order,
)

_REMEMBERED_STEPS = 256  # a poisoned request that is absent for this long has finished
_PAST_THE_LAYERS = 1 << 30
_NAMES_OPERATION = 1 << 16  # beside a hit's flags, so that it is news after one that named none
_IN_LAYERS = (layout.TOKENS, layout.POOLED)


class HitFinder:
    """Finds hits. It remembers each request that was hit, whose KV cache then stays bad."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        # Request id to the step when last seen, oldest first. Other threads only look ids up.
        self._poisoned: OrderedDict[str, int] = OrderedDict()
        self._blocks = SpoiltBlocks()
        self._bad_null_blocks: set[Site] = set()
        self._hazard_pattern = b""  # the latest that was looked into
        self.saw_bad_null_block = False  # containment clears this when it zeroes the block

    def poisoned_rows(self, batch: StepBatch) -> list[NDArray[np.bool_]]:
        """Flag the rows of requests that were hit earlier. The serving thread calls this."""
        poisoned = self._poisoned
        if not poisoned or batch.row_starts is None:
            return []
        is_known = np.array([name in poisoned for name in batch.request_ids], bool)
        flags = is_known & (batch.kv_lens > batch.query_lens)
        spaces = batch.row_starts[: layout.POOLED] if flags.any() else ()
        return [flags.repeat(np.diff(starts)) for starts in spaces]

    def find(self, step: Step, page: NDArray[np.int64], words: NDArray[np.int64]) -> list[Hit]:
        batch = step.batch
        if self._poisoned:  # a request with nothing cached starts clean, whatever its id
            for at in np.flatnonzero(batch.kv_lens == batch.query_lens):
                self._poisoned.pop(batch.request_ids[at], None)
            for name in step.restarted:
                self._poisoned.pop(name, None)
        self._blocks.forget_reused(batch, self._poisoned)
        if step.fault:  # any probe that had a hit too came later
            hits = [_as_hit(step, step.fault, words)]
        else:
            hits = list(self._hits(step, page, words)) if page[layout.LAST_HIT] else []
        if batch.row_starts is None:
            hits = hits[:1]
        if hits or self._poisoned:
            self._remember(step, hits)
        return hits

    def find_bad_null_block(self, step: Step, words: NDArray[np.int64]) -> BadNullBlock | None:
        """Report a bad null block, but only in the step in which it went bad, since it stays so."""
        orders, flags = words[:, layout.SITE_ORDER], words[:, layout.SITE_HAZARD]
        if np.count_nonzero(flags):
            self.saw_bad_null_block = True
        elif not self._bad_null_blocks:
            return None
        if (pattern := (orders > 0).tobytes() + flags.tobytes()) == self._hazard_pattern:
            return None
        self._hazard_pattern = pattern
        ran = in_launch_order(self._sites, orders)
        bad = {site.writer or site: site for site in ran if flags[site.index]}
        turned = [writer for writer in bad if writer not in self._bad_null_blocks]
        self._bad_null_blocks -= {site.writer or site for site in ran}
        self._bad_null_blocks |= bad.keys()
        return BadNullBlock(step, turned, int(orders[bad[turned[0]].index])) if turned else None

    def _hits(self, step: Step, page: NDArray[np.int64], words: NDArray[np.int64]) -> Iterator[Hit]:
        orders = words[:, layout.SITE_ORDER]
        ran = [each for each in in_launch_order(self._sites, orders) if each.space != layout.POOLED]
        bad_so_far: set[int] = set()
        earlier = None
        for seen, found in self._with_sources(read_hits(page)):
            site, order = self._sites[found.site], int(orders[found.site])
            # Rows past the last mark share it, and then cannot be told apart.
            count = seen.row_count * (seen.row_count <= page[layout.MARKS_SIZE + seen.space])
            owners = step.batch.requests_of(seen.space, seen.rows, int(count))
            # Attention carries a bad row to the later rows of its request. Those are victims.
            fresh = [place for place in owners if place not in bad_so_far]
            if not fresh and found.space != layout.POOLED:
                continue
            if bad_so_far:  # a draft's site has rows in two spaces, and the first has the arena
                found = replace(found, generation=0)
            bad_so_far.update(fresh)
            news = fresh
            if site.expects_poison or found.flags & layout.BAD_INPUT:
                news = [at for at in fresh if step.batch.request_ids[at] not in self._poisoned]
            before = [each for each in ran if orders[each.index] < order]
            clean, unscanned = _last_clean(before, words)
            is_aftermath = bool(fresh) and not news
            hit = Hit(
                step,
                site,
                found,
                order,
                news or fresh,
                clean,
                unscanned,
                earlier,
                is_aftermath,
                words,
            )
            may_spoil = news and seen.space == layout.TOKENS and site.model == "target"
            yield from self._by_poison(hit, seen) if may_spoil else [hit]
            if news:
                earlier = earlier or site.name

    def _with_sources(self, hits: list[LedgerHit]) -> Iterator[tuple[LedgerHit, LedgerHit]]:
        """Pair each hit with the one to blame: itself, or this rank's experts just before it."""
        for before, hit, after in zip([None, *hits], hits, [*hits[1:], None], strict=False):
            if not self._feeds(hit, after):
                yield hit, before if before and self._feeds(before, hit) else hit

    def _feeds(self, hit: LedgerHit, later: LedgerHit | None) -> bool:
        if later is None or later.flags & layout.BAD_INPUT:
            return False
        return self._sites[hit.site].feeds is self._sites[later.site]

    def _by_poison(self, hit: Hit, seen: LedgerHit) -> Iterator[Hit]:
        """Split a hit by the earlier fault that each request read, and note what it spoils."""
        batch, layer = hit.step.batch, layer_index(hit.site.name)
        if batch.row_starts is None:
            yield hit
            return
        starts = batch.row_starts[layout.TOKENS]
        # Outside the layers, a site comes before them all or after them all.
        depth = layer if layer is not None else _PAST_THE_LAYERS if hit.last_clean_site else -1
        groups: dict[Poison | None, list[int]] = {None: []}  # the first gets the snapshot
        for place in hit.affected:
            can_read = hit.site.expects_poison and layer is not None
            read = self._blocks.read_by(batch, place, layer or 0) if can_read else None
            groups.setdefault(read, []).append(place)
        groups = {read: places for read, places in groups.items() if places}
        owners = np.searchsorted(starts, seen.rows, side="right") - 1
        ledger = hit.ledger
        holds_poison = any(self._blocks.read_by(batch, at, _PAST_THE_LAYERS) for at in hit.affected)
        hit = replace(hit, holds_poison=holds_poison)
        for read, places in groups.items():
            wrote = Poison(hit.step.number, hit.step.time, depth, batch.request_ids[places[0]])
            for place in places:
                rows_left = starts[place + 1] - seen.rows[owners == place].min()
                self._blocks.add(batch, place, int(batch.kv_lens[place] - rows_left), wrote)
            if len(groups) > 1:
                ledger = replace(ledger, rows=seen.rows[np.isin(owners, places)])
            yield replace(hit, ledger=ledger, affected=places, wrote=wrote, read=read)
            ledger = replace(ledger, generation=0)

    def _remember(self, step: Step, hits: list[Hit]) -> None:
        names, poisoned = step.batch.request_ids, self._poisoned
        present = [name for name in names if name in poisoned]
        # A fault in the logits, the sampler or a draft leaves the target's cache clean.
        in_layers = (x for x in hits if x.site.space in _IN_LAYERS and x.site.model == "target")
        present += [names[place] for hit in in_layers for place in hit.affected]
        for name in present:
            poisoned[name] = step.number
            poisoned.move_to_end(name)
        while poisoned and next(iter(poisoned.values())) <= step.number - _REMEMBERED_STEPS:
            poisoned.popitem(last=False)


def _as_hit(step: Step, fault: Examined, words: NDArray[np.int64]) -> Hit:
    flags = layout.BAD_OUTPUT | _NAMES_OPERATION * fault.names_operation
    seen = LedgerHit(fault.site.index, flags, fault.site.space, np.zeros(0, np.intp), 0, 0)
    order, clean = int(words[:, layout.SITE_ORDER].max()), fault.last_clean_site
    return Hit(
        step, fault.site, seen, order, fault.affected, clean, [], None, False, words, examined=fault
    )


def _last_clean(sites: list[Site], words: NDArray[np.int64]) -> tuple[str | None, list[str]]:
    """Name the last site whose output was scanned, and the later ones whose output was not."""
    peaks = decode_peaks(words[:, layout.SITE_PEAK])
    unscanned: list[str] = []
    for site in reversed(sites):
        if not site.scans_output:
            unscanned.insert(0, site.name)
        elif not peaks[site.index] < 0:  # else it saw no live value
            return site.name, unscanned
    return None, unscanned
