"""Collects a worker's sites, and the gaps between them, while an engine's seams are hooked."""

import contextlib
from collections.abc import Callable, Iterator

from nanprobe.incident.record import Unwatched
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Step, StepBatch


class SitePlan:
    def __init__(self, engine: str, level: str) -> None:
        self.level = level
        self.sites: list[Site] = []
        self.gaps: list[Unwatched] = []
        self.traced: list[Site] = []  # those that torch.compile sees
        self.cache_checks: list[Callable[[], None]] = []  # run after warm-up, on the real cache
        # Lists something as unwatched, with the reason. The tracer takes this over once it exists.
        self.skip: Callable[[str, str], None] = self.list_gap
        self.is_serving = False
        self.batch: StepBatch | None = None  # of the latest real step
        self.step: Step | None = None  # the real step that is being traced; None while paused
        self._engine = engine

    def add(self, site: Site, *, traced: bool = False) -> Site:
        self.sites.append(site)
        if traced:
            self.traced.append(site)
        return site

    def list_gap(self, site: str, reason: str) -> None:
        self.gaps.append(Unwatched(site, reason))

    @contextlib.contextmanager
    def seam(self, site: str) -> Iterator[None]:
        """List the site as unwatched if the block fails, as it may on another release."""
        count = len(self.sites)
        try:
            yield
        except Exception as error:
            for broken in self.sites[count:]:
                broken.group = None  # one report is enough
            reason = f"this {self._engine} does not have the seam that nanprobe expects ({error})"
            self.skip(site, reason)
