"""Up to 0.28, two of MLA's prefill kernels give an LSE in base 2, which is merged as it is."""

import importlib
from typing import Any

_IN_BASE_2 = ("TRTLLM_RAGGED", "FLASHINFER")


def scalars(backend: Any) -> dict[str, int]:
    utilities = importlib.import_module("vllm.v1.attention.backends.utils")
    is_base_2 = backend.get_name() in _IN_BASE_2 and not hasattr(utilities, "log2_lse_to_ln")
    return {"lse_base": 2} if is_base_2 else {}
