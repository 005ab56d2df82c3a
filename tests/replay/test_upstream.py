"""Scripts on a kernel maintainer's machine, which has the kernel's own package and no vLLM."""

import pytest
import torch

from rig import Fault
from tests.helpers import run_cli
from tests.replay import cases, offline
from tests.replay.cases import PREFILL

pytestmark = pytest.mark.slow
SAME = cases.in_flash_attn("from tests.replay import same_call; same_call.assert_same(given)")
EXTRAS = {"sliding_window": 20, "soft_cap": 30.0}
PLANNED = {"num_splits": 4, "is_scheduled": 1}
PAGED = [
    ("FLASH_ATTN", {"scalars": {"fa_version": 4, **EXTRAS}}),
    ("FLASH_ATTN", {"scalars": {"fa_version": 4, "num_splits": 3}, "fp8": True}),
    ("FLASH_ATTN", {"scalars": {"fa_version": 3, **EXTRAS, **PLANNED}, "fp8": True}),
    ("FLASH_ATTN", {"scalars": {"fa_version": 2, **EXTRAS}, "page": 256}),
    ("FLASH_ATTN_MLA", {"scalars": PLANNED}),
]


def script_of(path, folder, *options):
    result = run_cli("replay", path, "--script", folder / "s.py", "--force", *options)
    assert result.exit_code == 0, result.stderr
    return folder / "s.py"


def words_of(script):
    return " ".join(script.read_text().split())


def assert_same_call(path, *options):
    done = offline.command("replay", path, *options, "--check", prelude=SAME)
    assert "the same call of" in done.stderr, done.stdout


@pytest.mark.parametrize("backend", ["FA4", "FA3", "FA2"])
def test_a_prefill_is_the_call_that_vllms_wrapper_makes(tmp_path, backend):
    path = cases.edited_prefill(
        tmp_path, lambda _: None, origin=cases.origin_with(f"FLASH_ATTN ({backend})")
    )
    assert_same_call(path)
    script = script_of(path, tmp_path)
    assert f"vLLM's {backend} is its own fork of FlashAttention" in words_of(script)
    assert "It was recorded with vllm 0.35.0" in words_of(script)
    assert offline.run_alone(script, upstream=True).returncode == 0


@pytest.mark.parametrize(("backend", "options"), PAGED)
def test_so_is_a_call_over_pages(tmp_path, backend, options):
    path = cases.paged(tmp_path, backend, [(1, 70), (3, 40)], **options)
    assert_same_call(path)
    done = offline.run_alone(script_of(path, tmp_path), upstream=True)
    assert (done.returncode, "running upstream_fa" in done.stdout) == (0, True), done.stderr


def test_flashmla_runs_from_its_own_package(tmp_path):
    script = script_of(cases.paged(tmp_path, "FLASHMLA", [(2, 70)], page=64), tmp_path)
    runs = [offline.run_alone(script, faults=x, upstream=True) for x in ([], [Fault("decode")])]
    assert [each.returncode for each in runs] == [0, 1]
    check = "from tests.replay.same_call import *; assert_fork_has_the_makers_parameters()"
    assert offline.shared().run("-c", check).returncode == 0


def test_beside_vllm_the_servers_build_runs_unless_the_other_is_asked_for(tmp_path):
    script = script_of(PREFILL, tmp_path)

    def run(name):
        return offline.run_alone(script, prelude=f"import os; os.environ['KERNEL_FROM'] = {name!r}")

    assert "running vllm_flash_attn" in run("").stdout
    assert "No module named 'flash_attn'" in run("upstream").stderr
    wrong = run("mine")
    assert (wrong.returncode, "must be vllm or upstream" in wrong.stderr) == (125, True)


def with_sinks(snapshot):
    snapshot.tensors["sinks"] = cases.Saved(torch.zeros(4), "weight")


@pytest.mark.parametrize(
    ("backend", "options", "words"),
    [
        ("TRITON_MLA", {}, "Only vLLM has this kernel."),
        ("FLASHMLA", {"page": 64, "fp8": True}, "only its fork has a dense FP8 decode"),
        ("FLASH_ATTN", {"scalars": {"fa_version": 2}}, "reads only pages of 256 tokens"),
        ("FLASH_ATTN", {"scalars": {"fa_version": 3}}, "FlashAttention 3 has sinks"),
    ],
)
def test_a_script_says_why_it_needs_vllm(tmp_path, backend, options, words):
    path = cases.paged(tmp_path, backend, [(1, 70)], **options)
    if "sinks" in words:
        with_sinks(snapshot := cases.read_snapshot(path))
        cases.save(tmp_path, snapshot, cases.embedded_record(path))
    text = words_of(script_of(path, tmp_path))
    assert (words in text, "upstream" in text) == (True, False)
