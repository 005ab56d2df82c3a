import pytest

from nanprobe import errors
from nanprobe.tracer import monitor
from tests.tracer.late_device import LateModel
from tests.tracer.models import Served


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(errors, "_logged", set())
    monkeypatch.setattr(monitor, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(monitor, "HEARTBEAT_SECONDS", 0.1)


@pytest.fixture
def late(request, tmp_path, monkeypatch):
    model = LateModel(tmp_path, monkeypatch, **getattr(request, "param", {}))
    yield model
    model.link.may_drain.set()
    model.run()
    model.tracer.close(10)


@pytest.fixture
def served(request, tmp_path, monkeypatch):
    for key, value in {"snapshot_interval": 0, **getattr(request, "param", {})}.items():
        monkeypatch.setenv(f"NANPROBE_{key.upper()}", str(value))
    with Served(tmp_path / "my incidents") as model:
        yield model
