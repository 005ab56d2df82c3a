"""These need SGLang's own environment, which `make test-sglang` builds."""

import functools

import pytest

from rig import checkpoint


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.engine)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return functools.cache(lambda kind: checkpoint(kind, tmp_path_factory.mktemp(kind)))
