import functools

import pytest

from rig import checkpoint
from tests.engines.vllm.support.harness import Engines, spoil_one_embedding, traced_engine


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.engine)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return functools.cache(lambda kind: checkpoint(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def engines(model, tmp_path_factory):
    return Engines(model("nvfp4"), tmp_path_factory)


@pytest.fixture(scope="session")
def eager_fp16(tmp_path_factory):
    """One engine for every test that needs no special start. It idles while others run."""

    folder = tmp_path_factory.mktemp("fp16")
    model = checkpoint("moe", folder / "model", edit=spoil_one_embedding)
    with traced_engine(model, folder, dtype="float16", enable_sleep_mode=True) as traced:
        yield traced
