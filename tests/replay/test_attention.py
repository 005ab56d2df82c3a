"""Paged attention on another kernel than the one that recorded it, and what replay refuses."""

import json

import pytest
import torch

from nanprobe.diagnosis import Sighting, diagnose
from nanprobe.incident.snapshot_file import read_snapshot
from rig import Fault
from tests.helpers import embedded_record
from tests.replay import cases, offline

pytestmark = pytest.mark.slow
WINDOW = {"sliding_window": 20}


@pytest.mark.parametrize(
    ("recorded", "other", "requests", "options"),
    [
        ("FLASHINFER_MLA", "FLASH_ATTN_MLA", [(1, 70), (3, 5)], {"padding": 2}),
        ("FLASH_ATTN_MLA", "FLASHMLA", [(1, 70), (3, 5)], {"page": 64, "padding": 1}),
        ("FLASHMLA", "FLASHINFER_MLA", [(2, 70), (2, 5)], {"page": 64, "fp8": True}),
        ("TOKENSPEED_MLA", "TRITON_MLA", [(2, 70), (2, 5)], {"fp8": True}),
        ("TRITON_ATTN", "FLASHINFER", [(1, 70), (7, 40), (1, 9)], {"scalars": WINDOW}),
        ("FLASHINFER", "TRITON_ATTN", [(1, 70), (1, 9)], {"fp8": True, "padding": 2}),
    ],
)
def test_both_kernels_compute_what_the_reference_does(tmp_path, recorded, other, requests, options):
    path = cases.paged(tmp_path, recorded, requests, **options)
    assert offline.kernel_agrees(path, "--backend", other)


def test_the_recorded_version_and_splits_win_over_this_machines(tmp_path):
    settings = {"fa_version": 2, "num_splits": 5, "max_seq_len": 4096, "max_query_len": 8}
    path = cases.paged(tmp_path, "FLASH_ATTN", [(1, 70)], scalars=settings)
    names = ["fa_version", "num_splits", "max_seqlen_k", "max_seqlen_q"]
    report = cases.in_flash_attn(f"print([given[name] for name in {names}])")
    done = offline.command("replay", path, "--json", prelude=report)
    assert json.dumps([*settings.values()]) in done.stderr


@pytest.mark.parametrize(
    ("backend", "options", "reason"),
    [
        ("FLASH_ATTN_MLA", {"fp8": True}, "has no FP8 cache"),
        ("TOKENSPEED_MLA", {}, "only on an FP8 cache"),
        ("FLASHMLA", {}, "only pages of 64 tokens"),
        ("FLASHMLA", {"page": 64, "scalars": WINDOW}, "has no sliding window"),
        ("FLASHINFER", {"scalars": {"decode_kernel": "xqa"}}, "another kernel than TRT-LLM's"),
        ("FLASHINFER", {"scalars": {"soft_cap": 30.0}}, "has no soft cap"),
    ],
)
def test_a_call_that_a_kernel_cannot_make_is_not_passed_off(tmp_path, backend, options, reason):
    result = offline.replay(cases.paged(tmp_path, backend, [(1, 70)], **options))
    assert (result["native"], reason in result["native_reason"]) == ("unavailable", True), result


def with_bad_slot(folder, length, position):
    """A decode with a window of 20, whose heads are all bad, and one slot that holds NaN."""
    path = cases.paged(folder, "FLASH_ATTN", [(1, length)], page=64, scalars=WINDOW)
    snapshot = read_snapshot(path)
    snapshot.tensors["kv_cache"].tensor[1 + position // 64, position % 64] = torch.nan
    snapshot.tensors["output"].tensor[0] = torch.nan
    return cases.save(folder, snapshot, embedded_record(path))


@pytest.mark.parametrize(
    ("position", "cause"), [(380, "cache"), (379, "cache_tail"), (10, "computed")]
)
def test_a_bad_slot_counts_by_its_distance_from_the_window(tmp_path, position, cause):
    snapshot = read_snapshot(with_bad_slot(tmp_path, 400, position))
    assert diagnose(Sighting(False, None), snapshot).cause == cause


def test_a_kernel_that_reads_before_its_window_is_cured_by_zeroing_what_lies_there(tmp_path):
    path = with_bad_slot(tmp_path, 100, 79)
    assert offline.replay(path)["native"] == "not_reproduced"
    result = offline.replay(path, Fault("attention", defect="reads_before_window"))
    assert (result["native"], offline.cures(result)) == ("reproduced", ["zero_cache_tail"])
