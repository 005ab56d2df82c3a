import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Session fixtures that hold engines. The tests of each run in one process, as do those of a file.
SHARED_ENGINES = ("engines", "eager_fp16")

if "PYTEST_XDIST_WORKER" in os.environ:  # a core for each process, and for the engines it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ.setdefault("RIG_WARM", "0")
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
for _name in [name for name in os.environ if name.startswith("NANPROBE")]:
    del os.environ[_name]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group(_group(item)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Long groups first, so that the short ones even out the two processes at the end."""
    lengths = {}
    for item in items:
        length = 2 if item.get_closest_marker("engine") else bool(item.get_closest_marker("slow"))
        length += _group(item) in SHARED_ENGINES
        lengths[_group(item)] = max(lengths.get(_group(item), 0), length)
    items.sort(key=lambda item: -lengths[_group(item)])


def _group(item):
    return next(
        (name for name in SHARED_ENGINES if name in item.fixturenames),
        f"{item.path.parent.name}.{item.path.stem}",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("no_gpu") and HAS_GPU:
        pytest.skip('runs the kernels on the CPU, which takes CUDA_VISIBLE_DEVICES=""')


@pytest.fixture(autouse=True)
def _private_default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
