import pytest

from tests.engines.vllm.served.conftest import engines, model

__all__ = ["engines", "model"]


def pytest_itemcollected(item):
    if "traced" in item.fixturenames:
        item.add_marker(pytest.mark.engine)
