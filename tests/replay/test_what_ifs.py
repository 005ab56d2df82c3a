"""Each what-if cures its own fault and no other. Engine tests do so for kinds A, B, F and J."""

import pytest

from rig import Fault
from tests.replay import cases, offline
from tests.replay.cases import PREFILL, in_decode, in_flash_attn

pytestmark = pytest.mark.slow


def test_an_offset_that_wraps_is_cured_by_low_block_ids(tmp_path):
    path = cases.paged(tmp_path, "FLASHINFER_MLA", [(1, 5), (1, 40)], first_block=120_000)
    offset = "given['block_tables'].max().long() * given['kv_cache'].stride(0)"
    result = offline.replay(
        path, prelude=in_decode(f"if {offset} >= 2**31: result[-1] = torch.nan")
    )
    assert offline.cures(result) == ["low_block_ids"]


def test_a_fault_that_needs_the_batch_is_cured_by_the_request_alone():
    prelude = in_flash_attn("if len(given['cu_seqlens_q']) > 2: result[-1] = torch.nan")
    assert offline.cures(offline.replay(PREFILL, prelude=prelude)) == ["request_alone"]


def test_a_fault_in_fp8_is_cured_by_a_wider_dtype_with_the_scales_applied(tmp_path):
    path = cases.paged(tmp_path, "FLASHINFER_MLA", [(1, 40)], fp8=True, cause="mismatch")
    prelude = in_decode("if given['query'].element_size() == 1: result *= 2")
    result = offline.replay(path, prelude=prelude)
    assert offline.cures(result) == ["wider_dtype"]


@pytest.mark.parametrize(
    ("times", "repeat", "counts", "words"),
    [
        (None, 4, (4, 4), "in all 4 runs, so the fault is steady"),
        (1, 4, (1, 4), "fails in 1 of 4 runs, so a race is suspected"),
        (1, 1, (1, 2), "fails in 1 of 2 runs, so a race is suspected"),
    ],
)
def test_a_race_is_told_from_a_steady_fault_and_cured_by_nothing(times, repeat, counts, words):
    result = offline.replay(PREFILL, Fault("prefill", times=times), options=["--repeat", repeat])
    assert (result["native_details"]["failures"], result["native_details"]["runs"]) == counts
    assert words in result["conclusion"]
    assert {each["cures"] for each in result["what_if"]} == {None if times else False}
