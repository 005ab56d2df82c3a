"""The plan of a vLLM worker's sites, with the parts of the worker that each seam needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from nanprobe.engines.common.plan import SitePlan
from nanprobe.engines.vllm.older import runner_early_v2, runner_v1
from nanprobe.engines.vllm.profile import PROFILE
from nanprobe.engines.vllm.runner import RunnerSeams
from nanprobe.settings import Settings

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


class Plan(SitePlan):
    def __init__(self, worker: Worker, settings: Settings) -> None:
        super().__init__(PROFILE.title, settings.level)
        self.settings = settings
        self.runner, self.config = worker.model_runner, worker.vllm_config
        self.seams = _seams_of(self.runner)
        self.model: nn.Module = worker.get_model()
        self.draft: Plan | None = None  # that of a draft model whose layers are watched
        self.holds = False  # whether sites hold their operands in full graphs

    @property
    def is_compiled(self) -> bool:
        return bool(self.config.compilation_config.mode)

    def modules(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Module]]:
        """List the language model's modules. A vision tower's rows are not the batch's tokens."""
        language = self.model
        with contextlib.suppress(AttributeError, NotImplementedError):
            language = self.runner.get_model().get_language_model()  # type: ignore[operator]
        inside = set(language.modules())
        named = self.model.named_modules(remove_duplicate=remove_duplicate)
        return ((path, module) for path, module in named if module in inside)


def _seams_of(runner: Any) -> RunnerSeams:
    if runner_v1.is_present(runner):
        return runner_v1.RunnerV1(runner)
    if runner_early_v2.is_present(runner):
        return runner_early_v2.EarlyRunnerV2(runner)
    return RunnerSeams(runner)
