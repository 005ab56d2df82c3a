"""Remembers which incident poisoned which KV blocks, so that a reader can point at its writer."""

from nanprobe.device import layout
from nanprobe.diagnosis import Finding
from nanprobe.incident.record import Link
from nanprobe.tracer.step import Hit

_BLOCKS = 1 << 16
_NULL_BLOCK = 0


class Lineage:
    """An entry outlives its block's reuse. It is asked only about a block that was found bad."""

    def __init__(self) -> None:
        self._writers: dict[int, str] = {}  # oldest first

    def wrote(self, incident: str, hit: Hit) -> None:
        if hit.site.space == layout.TOKENS:  # what follows the last layer writes no cache
            for place in hit.affected:
                self._add(incident, hit.step.batch.blocks_written(place))

    def wrote_null_block(self, incident: str) -> None:
        self._add(incident, {_NULL_BLOCK})

    def links(self, hit: Hit, finding: Finding) -> list[Link]:
        if finding.cause not in ("cache", "cache_tail"):
            return []
        blocks = {_NULL_BLOCK}
        if not finding.in_null_block:
            blocks = {block for at in hit.affected for block in hit.step.batch.blocks_read(at)}
        writers = [incident for block, incident in self._writers.items() if block in blocks]
        return [Link("written_by", writers[-1])] if writers else []

    def _add(self, incident: str, blocks: set[int]) -> None:
        for block in blocks:
            self._writers.pop(block, None)
            self._writers[block] = incident
        while len(self._writers) > _BLOCKS:
            del self._writers[next(iter(self._writers))]
