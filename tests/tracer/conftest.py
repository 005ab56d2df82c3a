import pytest

from tests.tracer.late_device import LateModel


@pytest.fixture
def late(request, tmp_path, monkeypatch):
    model = LateModel(tmp_path, monkeypatch, **getattr(request, "param", {}))
    yield model
    model.link.may_drain.set()
    model.run()
    model.tracer.close(10)
