import pytest

from tests.vllm_plugin.conftest import engines, model

__all__ = ["engines", "model"]


def pytest_itemcollected(item):
    if "traced" in item.fixturenames:
        item.add_marker(pytest.mark.engine)
