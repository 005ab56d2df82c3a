import pytest
import torch
from torch._dynamo.utils import counters

from tests.tracer.conftest import _as_in_a_new_process, served  # noqa: F401


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet():
    counters.clear()
