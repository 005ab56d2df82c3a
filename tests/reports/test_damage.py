"""The damage map says where an output is bad, and nowhere else."""

import math
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.reports.analysis import Analysis
from nanprobe.reports.damage import damage_maps
from nanprobe.reports.figures.damage import damage_figures
from tests.reports.incidents import RECORD


def mapped(operation, output, live, bad, **others):
    tensors = {"output": output if isinstance(output, Saved) else Saved(output, "output"), **others}
    return damage_maps(RECORD, Snapshot(operation, tensors, {}, live, bad))


def test_rows_by_heads_with_requests_and_padding():
    output = torch.zeros(26, 4, 8, dtype=torch.bfloat16)
    output[22, 1], output[22, 3, 0], output[23:] = math.nan, math.inf, math.nan
    [damage] = mapped("mla_prefill", output, 23, [22])
    assert (damage.unit, damage.count) == ("heads", 4)
    assert [tuple(vars(band).values()) for band in damage.bands] == [
        (0, 3, "....", False, False, 0),
        (3, 19, "....", False, False, 1),
        (22, 1, ".N.i", False, True, 1),
        (23, 3, "NNNN", True, False, None),
    ]


def test_a_partial_snapshot_keeps_its_row_and_head_numbers():
    source = Source([23, 4, 8], [32, 8, 1])
    kept = Saved(torch.full((2, 1, 8), math.nan), "output", "rows", 21, 3, source)
    [damage] = mapped("mla_prefill", kept, 23, [21, 22])
    assert (damage.first, damage.source_rows, damage.bands[0].first_row) == (3, 23, 21)


def test_the_damaged_output_is_the_one_that_is_drawn():
    lse = Saved(torch.tensor([[0.0, math.nan]]), "output")
    [damage] = mapped("merge", torch.zeros(1, 2, 8), 1, [0], lse=lse)
    assert (damage.tensor, damage.unit, damage.bands[0].cells) == ("lse", "heads", ".N")


def test_a_map_of_logits_is_the_same_for_any_token():
    def spoilt_at(token):
        logits = torch.zeros(1, 1000)
        logits[0, token] = math.nan
        return mapped("sampler", logits, 1, [0])

    assert spoilt_at(3) == spoilt_at(900)
    assert spoilt_at(3)[0].bands[0].cells == "N" + "." * 63


def test_finite_rows_are_marked_for_a_mismatch_and_not_for_a_capture():
    analysis = Analysis(1, "moe", [], {}, [], mapped("moe", torch.zeros(23, 8), 23, [22]))
    [wrong], [asked] = (
        damage_figures(replace(RECORD, cause=cause), analysis) for cause in ("mismatch", "manual")
    )
    assert "request 1, disagrees" in wrong.svg
    assert "disagrees" not in asked.svg
    assert "went bad" not in asked.svg + wrong.svg


@given(
    rows=st.integers(1, 300),
    columns=st.integers(1, 200),
    density=st.sampled_from([0, 0.001, 0.02, 0.9]),
    dtype=st.sampled_from([torch.float16, torch.float64, torch.float8_e4m3fn]),
    data=st.data(),
)
def test_a_cell_is_bad_just_if_it_covers_a_bad_value(rows, columns, density, dtype, data):
    bad = torch.rand(rows, columns, generator=torch.Generator().manual_seed(rows)) < density
    live = data.draw(st.integers(0, rows))
    output = torch.where(bad, math.nan, 1.0).to(dtype)
    [damage] = mapped("linear", output, live, bad[:live].any(1).nonzero()[:, 0].tolist())
    assert len(damage.bands) <= 32
    covered = [row for each in damage.bands for row in range(each.rows)]
    assert len(covered) == rows
    for band in damage.bands:
        stop, cells = band.first_row + band.rows, len(band.cells)
        assert band.first_row >= live if band.padding else stop <= live
        found = bad[band.first_row : stop].any(0).tolist()
        for cell, state in enumerate(band.cells):
            inside = found[cell * columns // cells : (cell + 1) * columns // cells]
            assert (state != ".") == any(inside)
