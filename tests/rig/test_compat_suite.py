"""tests/compat runs in other environments, and borrows scenarios from tests/engines/vllm."""

import pkgutil
from importlib import import_module

from tests import compat


def test_what_it_borrows_is_still_there(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "tools")
    names = [module.name for module in pkgutil.iter_modules(compat.__path__, "tests.compat.")]
    assert len([import_module(name) for name in names]) > 1
