import math

import pytest
import torch

from rig import Fault
from rig.leaves import attention, cache, paged
from rig.leaves.injection import Site, Step
from tests.rig.test_faults import Worker, bad_rows

TABLES, LENGTHS = torch.tensor([[1, 2, 0], [3, 4, 5]]), torch.tensor([6, 12])
STRAYS = {"reads_tail": (2, 3), "reads_null_block": (0, 0)}


@pytest.fixture
def worker(tmp_path):
    return Worker(tmp_path)


def decode(worker, slot):
    pages = torch.ones(6, 1, 4, 8)
    pages[slot[0], 0, slot[1]] = math.nan
    arguments = (torch.ones(2, 1, 4, 8), pages, 6, TABLES, LENGTHS, 1.0, 1.0, None)
    return worker.run("decode", paged.decode, *arguments)


def ordinary(worker, slot):
    keys, values, out = torch.ones(6, 4, 2, 8), torch.ones(6, 4, 2, 8), torch.empty(2, 4, 8)
    values[slot] = math.nan
    batch = (torch.arange(3), LENGTHS, 1.0, True, (-1, -1), TABLES, 0, None, None, None)
    operands = paged.Varlen(torch.ones(2, 4, 8), keys, values, out, *batch)
    worker.run("attention", paged.triton_attention, operands, None)
    return out


@pytest.mark.parametrize(("leaf", "run"), [("decode", decode), ("attention", ordinary)])
@pytest.mark.parametrize("defect", [None, *STRAYS])
@pytest.mark.parametrize("read_by", STRAYS)
def test_only_the_matching_defect_reads_a_stray_slot(worker, leaf, run, defect, read_by):
    worker.plant(*([Fault(leaf, defect=defect)] if defect else []))
    assert bad_rows(run(worker, STRAYS[read_by])) == ([0] if defect == read_by else [])


def test_an_unguarded_merge_differs_only_where_the_prefix_is_empty(worker):
    def merged():
        output, prefix = torch.empty(2, 1, 4), torch.tensor([1.0, 0]).view(2, 1, 1)
        sides = (prefix, torch.tensor([[0.5, -math.inf]]), prefix + 1, torch.ones(1, 2))
        worker.run("merge", attention.merge, output, None, *sides)
        return output

    worker.plant()
    sound = merged()
    worker.plant(Fault("merge", defect="unguarded"))
    assert (bad_rows(sound), bad_rows(merged())) == ([], [1])
    torch.testing.assert_close(merged()[0], sound[0])


def test_a_prefill_fault_can_spare_the_output(worker):
    worker.plant(Fault("prefill", target="lse", min_kv_len=5))
    x, offsets = torch.ones(7, 2, 4), torch.tensor([0, 2, 7])
    arguments = (x, x, x, offsets, offsets, 1.0, False, True, None)
    output, lse = worker.run("prefill", attention.prefill, *arguments)
    assert (bad_rows(output), lse.isnan().nonzero().tolist()) == ([], [[0, 6]])


@pytest.mark.parametrize("during", ["warm_up", "dummy", "served"])
@pytest.mark.parametrize("kind", ["warm_up", "dummy", "served"])
def test_a_fault_keeps_to_its_kind_of_step(worker, during, kind):
    worker.plant(Fault("cache_write", rows="padding", during=during))
    worker.step = Step(kind == "served", 1, 1, warming_up=kind == "warm_up")
    pages, halves = torch.zeros(2, 4, 6), torch.ones(1, 3)
    arguments = (halves, halves, pages, torch.tensor([-1]), "auto", torch.ones(()), False)
    worker.run("cache_write", cache.write_latents, *arguments)
    assert bad_rows(pages.flatten(0, 1)) == ([0] if during == kind else [])


@pytest.mark.parametrize(("draft", "layers"), [(None, [2, 3]), (True, [3]), (False, [2])])
def test_a_fault_can_tell_the_draft_from_the_target(worker, draft, layers):
    worker.binder.injector.first_draft_layer = 3
    worker.plant(Fault("moe", draft=draft))
    for layer in (2, 3):
        worker.site = Site(layer=layer)
        assert bad_rows(worker.moe()) == ([2] if layer in layers else [])
