"""The sites of one worker, and the gaps between them, as the seams find them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torch import nn

from nanprobe.engines.vllm.older.runners import seams_of
from nanprobe.incident.record import Unwatched
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


class Plan:
    def __init__(self, worker: Worker) -> None:
        self.runner, self.config = worker.model_runner, worker.vllm_config
        self.seams = seams_of(self.runner)
        self.model: nn.Module = worker.get_model()
        self.sites: list[Site] = []
        self.gaps: list[Unwatched] = []
        self.traced: list[Site] = []  # those that torch.compile sees
        self.cache_checks: list[Callable[[], None]] = []  # run after warm-up, on the real cache
        self.skip: Callable[[str, str], None] = self._skip  # the tracer's, once there is one
        self.is_serving = False
        self.batch: StepBatch | None = None  # of the latest real step

    @property
    def is_compiled(self) -> bool:
        return bool(self.config.compilation_config.mode)

    def add(self, site: Site, *, traced: bool = False) -> Site:
        self.sites.append(site)
        if traced:
            self.traced.append(site)
        return site

    def _skip(self, site: str, reason: str) -> None:
        self.gaps.append(Unwatched(site, reason))

    @contextlib.contextmanager
    def seam(self, site: str) -> Iterator[None]:
        """If this vLLM lacks what the block needs, the site is listed as unwatched."""
        count = len(self.sites)
        try:
            yield
        except Exception as error:
            for broken in self.sites[count:]:
                broken.group = None  # one report is enough
            self.skip(site, f"this vLLM does not have the seam that nanprobe expects ({error})")

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """The language model's modules. A vision tower's rows are not the batch's tokens."""
        language = self.model
        with contextlib.suppress(AttributeError, NotImplementedError):
            language = self.runner.get_model().get_language_model()  # type: ignore[operator]
        inside = set(language.modules())
        return ((path, module) for path, module in self.model.named_modules() if module in inside)
