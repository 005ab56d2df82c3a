import functools

import pytest
import torch

from tests.conftest import HAS_GPU
from tests.device.harness import Bench

_TARGETS = [
    pytest.param(("torch", "cpu"), id="torch"),
    pytest.param(
        ("triton", "cpu"),
        id="triton-interpreted",
        marks=pytest.mark.skipif(HAS_GPU, reason="the kernels are compiled on this machine"),
    ),
    pytest.param(("triton", "cuda"), id="triton-gpu", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    from rig.inside.interpreter import patch_language_once_per_launch

    patch_language_once_per_launch()


@pytest.fixture(params=_TARGETS, scope="module")
def new_bench(request):
    kernels, device = request.param
    return functools.partial(Bench, kernels, torch.empty(0, device=device).device)
