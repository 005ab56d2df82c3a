"""Picks the seams that fit the model runner of the installed vLLM."""

from typing import Any

from nanprobe.engines.vllm.older import runner_early_v2, runner_v1
from nanprobe.engines.vllm.runner import RunnerSeams


def seams_of(runner: Any) -> RunnerSeams:
    if runner_v1.is_present(runner):
        return runner_v1.RunnerV1(runner)
    if runner_early_v2.is_present(runner):
        return runner_early_v2.EarlyRunnerV2(runner)
    return RunnerSeams(runner)
