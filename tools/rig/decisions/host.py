"""The child process that resolves vLLM's configuration, and builds each model with no weights."""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

from rig import environment
from rig.decisions import hardware
from rig.faults import FaultFolder
from rig.leaves.injection import Injector, Step


def main(side: str, options_by_kind: dict[str, dict[str, Any]]) -> None:
    if side == "cuda":
        hardware.install()
    # These imports settle the platform.
    from rig.inside import device

    device.install_streams()
    import rig.decisions.survey  # noqa: F401  (once, for all the forks)

    # vLLM caches its choices, so each model gets a process of its own.
    for kind, options in options_by_kind.items():
        child = multiprocessing.get_context("fork").Process(
            target=_decide, args=(side, kind, options)
        )
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"It failed for {kind}.")


def _decide(side: str, kind: str, options: dict[str, Any]) -> None:
    from rig.decisions import survey

    folder = Path(os.environ[environment.FOLDER])
    config = survey.resolve(options)
    if side == "rig":
        from vllm.config import set_current_vllm_config

        from rig.inside import kernels

        idle = Injector(FaultFolder(folder), 0, 0, lambda: Step(False, 0, 0))
        with set_current_vllm_config(config):  # as in a worker
            kernels.install(config, idle)
    with hardware.WithoutMemory():
        decisions = survey.decisions(config)
    (folder / f"{kind}.json").write_text(json.dumps(decisions, indent=1))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
