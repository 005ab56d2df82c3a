"""SGLang and its fork each pin a Triton of their own, and the rig never compiles a kernel."""

import os
import sys
from subprocess import run

COMPILE = """
import torch
from unittest import mock
from bench import variants
from nanprobe.device import kernels, layout, ops
from nanprobe.device.kernels import page_index
from nanprobe.device.page_index import PageIndex

for target in ("sm_90", "sm_100"):
    words = torch.zeros(64, dtype=torch.int64)
    index = variants.Variants(page_index.LAUNCHER, target)
    with variants.watch(target) as seen, mock.patch.object(page_index, "LAUNCHER", index):
        kernels.begin(words, [0] * (4 + layout.SPACES))
        kernels.probe(words, words, [], [], [0])
        with mock.patch.object(ops, "choose_kernels", return_value="triton"):
            PageIndex(words.device, "triton", 4, 4)
    for kernel in (seen["begin"], seen["probe"], index):
        print(*(len(each.asm["cubin"]) for each in kernel.compile()))
"""


def test_this_triton_compiles_each_kernel_that_a_rank_launches(pytestconfig):
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(pytestconfig.rootpath / "tools")}
    done = run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [int(size) > 0 for size in done.stdout.split()] == [True] * 6
