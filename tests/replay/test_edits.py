"""A cut or an edit changes what it says, and nothing else."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nanprobe import reference
from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.operations import operation_of
from nanprobe.operations.common.rows import cut, gather, padding_of, parts_of
from nanprobe.replay.runners import at_full_size
from tests.helpers import embedded_record
from tests.replay import cases


@given(rows=st.lists(st.integers(-1, 4), min_size=1, max_size=7), gap=st.integers(0, 3))
def test_gathered_rows_keep_their_strides_and_the_gaps_after_them(rows, gap):
    whole = torch.arange(1.0, 5 * (6 + gap) + 1).view(5, -1)
    picked = gather(whole[:, :6].view(5, 2, 3), torch.tensor(rows))
    assert picked.stride() == (6 + gap, 3, 1)
    for at, row in enumerate(rows):
        width = 6 if at == len(rows) - 1 or row == 4 else 6 + gap  # no gap follows a last row
        found = picked.as_strided((width,), (1,), at * (6 + gap))
        assert found.equal(whole[row, :width] * (row >= 0))


def test_a_transposed_tensor_stays_transposed():
    lse = torch.randn(4, 9).T
    picked = gather(lse, torch.tensor([7, 2]))
    assert (picked.stride(), picked.equal(lse[[7, 2]])) == ((1, 2), True)


@pytest.fixture(params=["FLASHINFER_MLA", "TRITON_ATTN", "prefill"])
def case(request, tmp_path):
    path = cases.PREFILL
    if request.param != "prefill":
        options = {"first_block": 50, "padding": 2, "fp8": request.param.endswith("MLA")}
        path = cases.paged(tmp_path, request.param, [(2, 70), (3, 40)], **options)
    return embedded_record(path), read_snapshot(path)


def output_of(snapshot):
    return reference.evaluate(snapshot, torch.arange(snapshot.live_rows))["output"]


def test_no_what_if_changes_the_true_result_or_the_original(case):
    record, snapshot = case
    before = {name: each.tensor.float().nan_to_num() for name, each in snapshot.tensors.items()}
    changes = [
        each for each in operation_of(snapshot).replay.what_ifs if each.name != "request_alone"
    ]
    changed = [found for each in changes if (found := each.edit(snapshot, record))]
    assert changed
    for each in changed:
        torch.testing.assert_close(output_of(each), output_of(snapshot), atol=1e-2, rtol=1e-2)
    assert all(e.tensor.float().nan_to_num().equal(before[n]) for n, e in snapshot.tensors.items())


def test_a_request_gives_the_same_result_alone(case):
    record, snapshot = case
    parts = parts_of(record, snapshot)
    assert [part.place for part in parts] == [0, 1]
    for part in parts:
        alone = cut(snapshot, [part], padding_of(snapshot))
        torch.testing.assert_close(output_of(alone), output_of(snapshot)[part.rows])


def test_a_source_that_claims_terabytes_is_not_rebuilt():
    record, snapshot = embedded_record(cases.PREFILL), read_snapshot(cases.PREFILL)
    keys = snapshot.tensors["k"]
    source = dataclasses.replace(keys.source, shape=[1 << 32, 4, 192])
    snapshot.tensors["k"] = dataclasses.replace(keys, source=source)
    case, [note] = at_full_size(record, snapshot)
    assert (len(case.tensors["k"].tensor), "too large" in note) == (23, True)
    with pytest.raises(UnavailableError, match="too much memory"):
        gather(torch.zeros(1).as_strided((1, 1), (1 << 40, 1)), torch.tensor([0, -1]))
