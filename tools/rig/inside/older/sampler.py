"""Top-k/top-p up to 0.27. Only batches of eight or more reach the Triton kernel."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rig.leaves.injection import Call, Injector, Rows


def is_present(real: Callable[..., Any]) -> bool:
    return "has_topp_only_rows" not in inspect.signature(real).parameters


def top_k_top_p(real: Callable[..., Tensor], injector: Injector) -> Callable[..., Tensor]:
    def run(call: Call, logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
        # V1 warms up on the largest batch, twice. The interpreter would take minutes over it.
        if not injector.step().warming_up:
            logits = real(logits, k, p)
        call.corrupt(logits, Rows(live=range(len(logits))))
        return logits

    return run
