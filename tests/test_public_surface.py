"""A program written against a release keeps working in every later one."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("public_surface.py")


@pytest.mark.slow
def test_all_that_was_released_is_still_there():
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    released = SCRIPT.with_suffix(".txt").read_text().splitlines()
    assert sorted(set(released) - set(done.stdout.splitlines())) == []
