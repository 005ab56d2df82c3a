"""What the real kernels of every family share. `replay --script` copies this, as it does them."""

from typing import Any

import torch


def launch_as_tuned(launch: Any, stored: dict[str, torch.Tensor], arguments: dict[str, Any]) -> Any:
    """Launch a kernel while FlashInfer's autotuner repeats the choices that were recorded.

    A tactic is an index into one version's kernels, so any other version chooses for itself.
    """
    if "tactics" not in stored:
        return launch(**arguments)
    import json
    from importlib.metadata import version
    from unittest import mock

    from flashinfer.autotuner import AutoTuner

    recorded = json.loads(bytes(stored["tactics"].tolist()))
    is_same = recorded["version"] == version("flashinfer-python")
    choices, choose = recorded["choices"] if is_same else {}, AutoTuner.choose_one

    def as_tuples(tactic: Any) -> Any:
        return tuple(map(as_tuples, tactic)) if isinstance(tactic, list) else tactic

    def repeat(tuner: Any, custom_op: str, runners: list[Any], *rest: Any, **named: Any) -> Any:
        name, tactic = choices.get(custom_op, (None, None))
        for runner in runners:
            if type(runner).__name__ == name:
                return runner, as_tuples(tactic)
        return choose(tuner, custom_op, runners, *rest, **named)

    with mock.patch.object(AutoTuner, "choose_one", repeat):
        return launch(**arguments)
