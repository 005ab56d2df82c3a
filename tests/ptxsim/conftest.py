from types import SimpleNamespace

import pytest

from ptxsim import Simulated
from tests.ptxsim import kernels


@pytest.fixture(scope="session")
def simulated():
    """The kernels of kernels.py, by name."""
    found = {name: each for name, each in vars(kernels).items() if hasattr(each, "fn")}
    return SimpleNamespace(**{name: Simulated(each) for name, each in found.items()})
