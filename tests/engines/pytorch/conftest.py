from tests.tracer.conftest import _as_in_a_new_process, served  # noqa: F401
