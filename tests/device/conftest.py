import contextlib
import functools

import pytest
import torch

from ptxsim.probe import simulate
from tests.conftest import HAS_GPU
from tests.device.harness import Bench

# The kernels, their device, and the compute capability to simulate.
_TARGETS = [
    pytest.param(("torch", "cpu", None), id="torch"),
    pytest.param(("triton", "cpu", None), id="triton-interpreted", marks=pytest.mark.no_gpu),
    pytest.param(("triton", "cpu", 90), id="triton-sm_90", marks=pytest.mark.no_gpu),
    pytest.param(("triton", "cpu", 100), id="triton-sm_100", marks=pytest.mark.no_gpu),
    pytest.param(("triton", "cuda", None), id="triton-gpu", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    if not HAS_GPU:
        from rig.inside.interpreter import patch_language_once_per_launch

        patch_language_once_per_launch()


@pytest.fixture(params=_TARGETS)
def target(request):
    return request.param


@pytest.fixture(params=["inline", "held"])
def new_bench(request, target):
    (kernels, device, capability), holds = target, request.param == "held"
    with simulate(capability) if capability else contextlib.nullcontext() as simulation:
        yield functools.partial(
            Bench, kernels, torch.empty(0, device=device).device, simulation=simulation, holds=holds
        )
