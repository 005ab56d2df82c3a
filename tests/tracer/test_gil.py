import sys

import pytest

from nanprobe.tracer.gil import handed_over_promptly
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
    with handed_over_promptly():
        with pytest.raises(KeyError), handed_over_promptly():
            raise KeyError
        assert sys.getswitchinterval() == 0.001
    assert sys.getswitchinterval() == before


def test_an_interval_that_the_host_sets_meanwhile_stays():
    with handed_over_promptly():
        sys.setswitchinterval(0.5)
    assert sys.getswitchinterval() == 0.5
