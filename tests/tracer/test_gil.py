import sys

import pytest

from nanprobe.tracer.threads import short_gil_turns
from tests.helpers import wait_until


@pytest.fixture(autouse=True)
def _interval():
    wait_until(lambda: sys.getswitchinterval() > 0.001)  # an earlier test's writer may be busy
    before = sys.getswitchinterval()
    yield
    sys.setswitchinterval(before)


def test_the_interval_is_short_until_the_last_holder_leaves():
    sys.setswitchinterval(0.007)
    before = sys.getswitchinterval()
    with short_gil_turns():
        with pytest.raises(KeyError), short_gil_turns():
            raise KeyError
        assert sys.getswitchinterval() == 0.001
    assert sys.getswitchinterval() == before


def test_an_interval_that_the_host_sets_meanwhile_stays():
    with short_gil_turns():
        sys.setswitchinterval(0.5)
    assert sys.getswitchinterval() == 0.5
