from tests.operations.conftest import _seeded  # noqa: F401
