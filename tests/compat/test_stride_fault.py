"""docs/guide/stride-fault.md at its real size: a fault in vLLM's own kernel."""

import subprocess
import sys

import pytest

import stride_fault
from tests.compat.release import VERSION, json_from, on_todays_release, recorded_release
from tests.engines.vllm.support.harness import snapshot_of
from tests.helpers import affected, blame, cli_json, evidence

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(VERSION != "0.20.1", reason="the fault was reported from 0.20.1"),
]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """What the script printed, and the incident."""
    folder = tmp_path_factory.mktemp("stride") / "example"
    printed = subprocess.check_output([sys.executable, stride_fault.__file__, folder], text=True)
    [incident] = cli_json("list", folder / "incidents")
    return printed, incident


def test_top_p_is_blamed_for_the_replies_that_broke(example):
    printed, incident = example
    assert blame(incident) == ("sampler.top_p", None, "empty_row")
    assert incident["last_clean_site"] == "sampler.processors"
    assert affected(incident) == printed.partition(":")[2].split()
    assert "shape [192, 100278] and strides [100288, 1]" in evidence(incident)


def test_the_kernels_input_is_kept_with_its_gaps(example):
    snapshot = snapshot_of(example[1])
    before, after = (snapshot.tensors[name].tensor for name in ("unfiltered", "output"))
    assert (before.shape, before.stride()) == ((192, 100_278), (100_288, 1))
    assert before.isfinite().all()
    assert (before == after)[after.isfinite()].all()
    # The head's padding has no weights, so its logits were zero until the kernel masked them.
    gaps = (191, 10), (100_288, 1)
    assert (before[:, -1:].as_strided(*gaps, before.storage_offset() + 100_278) == 0).all()
    assert after[:, -1:].as_strided(*gaps, after.storage_offset() + 100_278).isneginf().all()


def test_this_releases_kernel_reproduces_it_and_a_contiguous_copy_cures_it(example):
    replay = json_from(sys.executable, "-m", "nanprobe", "replay", example[1]["path"], "--json")
    assert (replay["reference"], replay["native"]) == ("finite", "reproduced")
    assert [each["name"] for each in replay["what_if"] if each["cures"]] == ["contiguous"]
    assert replay["versions_differ"] == []


def test_todays_kernel_does_not_reproduce_it(example):
    replay = on_todays_release("-m", "nanprobe", "replay", example[1]["path"], "--json")
    assert (replay["native"], recorded_release(replay)) == ("not_reproduced", VERSION)
