"""The rig's list of FlashAttention 4's parameters, against its makers' wheel."""

import ast
import os
import subprocess
import zipfile

import pytest

from rig.offline.parameters import signature_of
from tests.compat.release import MINOR

pytestmark = pytest.mark.skipif(MINOR != 32, reason="it does not depend on vLLM, so once is enough")


def test_the_rig_takes_the_parameters_that_fa4_does(tmp_path):
    python = os.environ["COMPAT_CURRENT_PYTHON"]  # a release's own environment has no pip
    pip = [python, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", tmp_path]
    subprocess.run([*pip, "--only-binary", ":all:", "flash-attn-4==4.0.0b43"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        body = ast.parse(wheel.read("flash_attn/cute/interface.py")).body
    named = {getattr(each, "name", None): each for each in body}
    real = named["_flash_attn_fwd"].args
    assert [each.arg for each in real.args + real.kwonlyargs] == [
        *signature_of("_flash_attn_fwd").parameters
    ]
    fields = (each for each in named["TensorwiseScales"].body if isinstance(each, ast.AnnAssign))
    assert [each.target.id for each in fields] == ["q", "k", "v"]
