"""The interpreter accepts kernels that the compiler refuses, so compile them too."""

import json
import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, pytestconfig):
    env = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("t")),
    }
    command = [sys.executable, "-m", "tests.device.compile_kernels"]
    done = subprocess.run(
        command, env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "sm_100", "gfx942"])
def test_each_kernel_has_one_variant_and_it_compiles(compiled, target):
    [begin], [probe] = compiled[target]["begin"], compiled[target]["probe"]
    assert begin["binary_bytes"] > 0
    assert probe["has_16_byte_loads"]
    assert probe["is_capped"] == target.startswith("sm_")
