import functools

import pytest
from rig import checkpoint

from tests.vllm_plugin.harness import Engines


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.engine)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return functools.cache(lambda kind: checkpoint(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def engines(model, tmp_path_factory):
    return Engines(model("nvfp4"), tmp_path_factory)
