"""Has a stand-in ask FlashInfer's own autotuner which kernel to run, as the real function does."""

import functools
from collections.abc import Callable
from typing import Any

from rig.inside.modules import patchable

MLA_DECODE_OP = "trtllm_batch_decode_mla"
# The tuner tells the kernels apart by their runners' classes. Untuned, it picks the first.
MLA_DECODE_RUNNERS = {
    "_BatchMLAPagedAttentionTrtllmGenBackend": "trtllm-gen",
    "_BatchMLAPagedAttentionCuteDslMonolithicBackend": "cute-dsl",
}


def mla_decode(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Resolves `backend="auto"` before the launch, so that a witness shows the choice."""
    tuning = patchable("flashinfer.autotuner")
    unused = {"get_valid_tactics": None, "forward": None}  # the rig never tunes
    runners = [type(name, (tuning.TunableRunner,), unused)() for name in MLA_DECODE_RUNNERS]

    @functools.wraps(kernel)
    def tuned(**given: Any) -> Any:
        if given.get("backend", "auto") == "auto":
            tuner = tuning.AutoTuner.get()
            runner, _ = tuner.choose_one(MLA_DECODE_OP, runners, tuning.TuningConfig(), [])
            given["backend"] = MLA_DECODE_RUNNERS[type(runner).__name__]
        return kernel(**given)

    return tuned
