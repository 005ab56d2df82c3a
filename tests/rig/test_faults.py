import math

import pytest
import torch

from rig import Fault, graphs
from rig.faults import FaultFolder
from rig.inside.binding import Binder
from rig.leaves import attention, cache, moe
from rig.leaves.injection import Injector, Site, Step


class Worker:
    """Rank 1 of replica 0, in layer 2 of a step that has three real tokens."""

    def __init__(self, folder):
        self.folder = FaultFolder(folder)
        self.site = Site(layer=2)
        self.step = Step(served=True, real_tokens=3, longest_sequence=5)
        self.binder = Binder(Injector(self.folder, 1, 0, lambda: self.step), lambda: self.site)

    def plant(self, *faults):
        self.folder.plant(faults)

    def run(self, leaf, stand_in, *args):
        return self.binder.injector.run(leaf, self.site, {}, lambda call: stand_in(call, *args))

    def prefill(self, causal=True):
        """Two requests, with 2 and 5 keys."""
        x, offsets = torch.ones(7, 2, 4), torch.tensor([0, 2, 7])
        arguments = (x, x, x, offsets, offsets, 1.0, causal, False, None)
        return self.run("prefill", attention.prefill, *arguments)

    def moe(self, rows=4):
        output = torch.empty(rows, 8)
        self.run("moe", moe.sum_choices, torch.ones(rows, 2, 8), output, None, None)
        return output


@pytest.fixture
def worker(tmp_path):
    return Worker(tmp_path)


def bad_rows(tensor):
    return (~tensor.isfinite()).flatten(1).any(dim=1).nonzero().flatten().tolist()


def moe_sum(input, output, topk_ids=None, expert_map=None, bias=None):
    """Plays the real kernel, of which only the signature is used."""


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        ({}, [1, 6]),
        ({"min_kv_len": 5}, [6]),
        ({"min_kv_len": 6}, []),
        ({"layer": 2, "rank": 1, "dp_rank": 0, "part": "new_tokens"}, [1, 6]),
        ({"layer": 1}, []),
        ({"rank": 0}, []),
        ({"dp_rank": 1}, []),
        ({"part": "context"}, []),
        ({"rows": "padding"}, []),
        ({"rows": "all"}, list(range(7))),
    ],
)
def test_an_attention_fault_hits_the_requests_that_match(worker, fields, rows):
    worker.plant(Fault("prefill", **fields))
    assert bad_rows(worker.prefill()) == rows


def test_an_attention_fault_writes_its_value_to_head_0(worker):
    worker.plant(Fault("prefill", value=math.inf, part="context"))
    assert worker.prefill(causal=False)[6].tolist() == [[math.inf] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("fields", "served", "dummy"),
    [
        ({}, [2], []),
        ({"row": 0}, [0], []),
        ({"row": 3}, [], []),
        ({"min_kv_len": 6}, [], []),
        ({"rows": "padding"}, [3], [3]),
        ({"rows": "all"}, [0, 1, 2, 3], [0, 1, 2, 3]),
    ],
)
def test_moe_rows_in_served_and_dummy_steps(worker, fields, served, dummy):
    worker.plant(Fault("moe", **fields))
    assert bad_rows(worker.moe()) == served
    worker.step = Step(served=False, real_tokens=3, longest_sequence=5)
    assert bad_rows(worker.moe()) == dummy


def test_a_replica_hits_its_own_share_of_pooled_rows(worker):
    worker.site = Site(layer=2, own_rows=slice(4, 8))
    worker.plant(Fault("moe", row=0), Fault("moe", rows="padding"))
    assert bad_rows(worker.moe(rows=8)) == [4, 7]


def test_planting_again_restarts_the_count(worker):
    for _ in range(2):
        worker.plant(Fault("moe", times=1))
        assert [bad_rows(worker.moe()) for _ in range(2)] == [[2], []]


@pytest.mark.parametrize(("rows", "slots"), [("chosen", [5]), ("padding", [0])])
def test_a_cache_write_fault_reaches_the_cache(worker, rows, slots):
    worker.plant(Fault("cache_write", rows=rows))
    pages, halves = torch.zeros(2, 4, 6), torch.ones(3, 3)
    arguments = (halves, halves, pages, torch.tensor([4, 5, -1]), "auto", torch.ones(()), False)
    worker.run("cache_write", cache.write_latents, *arguments)
    assert bad_rows(pages.flatten(0, 1)) == slots


def test_a_fault_planted_after_capture_fires_on_replay_and_leaves_a_witness(worker):
    worker.plant()
    kernel = worker.binder.function(moe_sum, "moe", moe.sum_choices)
    choices, output, graph = torch.ones(4, 2, 8), torch.empty(4, 8), graphs.Graph()
    with graphs.capture(graph):
        kernel(choices, output)
    worker.site = Site(layer=0)
    worker.plant(Fault("moe", layer=2, witness=True))
    choices.fill_(3)
    graph.replay()
    choices.fill_(4)

    (witness,) = worker.folder.witnesses()
    assert graph.names == ["leaf::moe"]
    assert [witness[key] for key in ("leaf", "layer", "rank", "rows")] == ["moe", 2, 1, [2]]
    assert witness["input"].unique().tolist() == [3]
    assert bad_rows(witness["output"]) == bad_rows(output) == [2]


def test_a_leaf_refuses_what_the_real_kernel_or_the_stand_in_cannot_do(worker):
    kernel = worker.binder.function(moe_sum, "moe", moe.sum_choices)
    x = torch.ones(1, 1, 1)
    with pytest.raises(TypeError, match="scale"):
        kernel(x, x, scale=2)
    with pytest.raises(NotImplementedError, match="bias"):
        kernel(x, x, bias=x)
    with pytest.raises(TypeError, match="result"):
        worker.binder.function(moe_sum, "moe", moe.silu_and_mul)


@pytest.mark.parametrize(
    "fields",
    [
        {"leaf": "fa4"},
        {"rows": "some"},
        {"part": "context"},
        {"defect": "unguarded"},
        {"target": "lse"},
        {"during": "dummy"},
    ],
)
def test_a_fault_that_could_never_fire_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Fault(**{"leaf": "decode", **fields})
