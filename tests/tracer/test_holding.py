"""Which launches of a captured forward share a scan, in the rig's graphs."""

import weakref
from collections import deque

import pytest
import torch

from nanprobe.device import holding, ops
from nanprobe.device.holding import Rehearsal
from nanprobe.engines.vllm.sites import recurrent_state
from rig import graphs
from tests.device.harness import Bench, same_bits

SITES, ROWS, WIDTH = 10, 4, 64
ROW_BYTES = 4 * WIDTH


class Model:
    """Each site adds one. `faults` goes into a site's result, and `after` runs on that."""

    def __init__(self, after=lambda site, result: None):
        self.bench = Bench("torch", torch.device("cpu"), sites=SITES)
        self.faults, self.after = torch.zeros(SITES, ROWS, WIDTH), after
        self.order = list(range(SITES))

    def forward(self):
        values = torch.zeros(ROWS, WIDTH)
        for site in self.order:
            result = values + 1 + self.faults[site]
            self.bench.sites[site].probe({"output": result})
            values = result.clone()
            self.after(site, result)

    def rehearse(self):
        with ops.intercepted((rehearsal := Rehearsal(self.bench.buffers)).take):
            self.forward()
        self.holder = rehearsal.finish()
        return rehearsal

    def capture(self):
        """Gives each of nanprobe's launches: a probe as a dot, and a table's scan as a T."""
        self.graph = graphs.Graph()
        with graphs.capture(self.graph), ops.intercepted(self.holder.take):
            self.forward()
            self.holder.finish()
        for table in self.holder.tables:
            table.fill()
        signs = {"nanprobe::probe": ".", "nanprobe::scan_held": "T"}
        return "".join(signs.get(name, "") for name in self.graph.names)

    def check_every_site(self):
        for generation, site in enumerate(sorted(set(self.order)), 1):
            self.faults.zero_()[site, 2, 5] = torch.nan
            self.bench.begin(ROWS, generation, generation)
            self.graph.replay()
            assert [hit[:2] for hit in self.bench.hits()] == [(site, [2])]
            expected = self.faults[site] + self.order.index(site) + 1
            assert same_bits(self.bench.capture().tensors["output"].tensor, expected)


def at(chosen, action):
    return lambda site, result: action(result) if site == chosen else None


def test_operands_that_nothing_writes_share_one_scan():
    model = Model()
    assert model.rehearse().overwritten == set()
    assert model.capture() == "T"
    model.check_every_site()


def test_the_rig_would_show_an_operand_that_was_not_kept_alive():
    model = Model()
    model.rehearse()
    model.holder._alive = deque(maxlen=0)
    model.capture()
    with pytest.raises(AssertionError):
        model.check_every_site()


@pytest.mark.parametrize(
    "overwrite",
    [torch.Tensor.zero_, lambda x: x.mul_(2.5), lambda x: x[-1, -1:].neg_()],
    ids=["cleared", "scaled", "one value"],
)
def test_a_site_that_is_overwritten_ends_the_table_before_it(overwrite):
    model = Model(at(4, overwrite))
    assert model.rehearse().overwritten == {4}
    assert model.capture() == "T.T"
    model.check_every_site()


def test_scaling_is_seen_in_a_dummy_batch_of_zeros():
    model = Model(at(4, lambda result: result.mul_(2.5)))
    model.faults.fill_(-1)
    assert model.rehearse().overwritten == {4}


def test_a_buffer_that_sites_share_is_held_only_for_the_last():
    bench, shared = Bench("torch", torch.device("cpu")), torch.ones(ROWS, WIDTH)
    with ops.intercepted((rehearsal := Rehearsal(bench.buffers)).take):
        for site in bench.sites:
            site.probe({"input": shared.fill_(1)})
    rehearsal.finish()
    assert rehearsal.overwritten == {0, 1}


def test_a_run_that_is_shorter_than_a_scan_keeps_its_probes():
    model = Model(at(2, torch.Tensor.zero_))
    model.rehearse()
    assert model.capture() == "...T"


def test_no_more_than_the_budget_is_held_at_once(monkeypatch):
    monkeypatch.setattr(holding, "HELD_BYTES", 5 * ROWS * ROW_BYTES)
    model = Model()
    assert model.rehearse().held_bytes == holding.HELD_BYTES
    assert model.capture() == "TT"
    model.check_every_site()


def test_a_site_that_runs_twice_keeps_its_probes():
    model = Model()
    model.order = [0, 1, 2, 3, 4, 5, 4]
    model.rehearse()
    assert model.capture() == "T..."


def test_a_capture_that_leaves_the_rehearsed_path_misses_no_site():
    model = Model()
    model.rehearse()
    model.order = [0, 1, 2, 3, 4, 7, 6, 5]
    assert model.capture() == "T..."
    model.check_every_site()


def test_a_capture_that_ends_early_still_scans_what_it_holds():
    model = Model()
    model.rehearse()
    model.order = [0, 1, 2]
    assert model.capture() == "T"
    model.check_every_site()


def test_the_rehearsal_leaves_no_noise_in_a_buffer_that_sites_share():
    bench, result = Bench("torch", torch.device("cpu")), torch.full((ROWS, WIDTH), 7.0)
    with ops.intercepted((rehearsal := Rehearsal(bench.buffers)).take):
        for site in bench.sites:
            result[0] = site.index + 2  # and no kernel writes the padding
            site.probe({"output": result})
    rehearsal.finish()
    assert (result[0].unique().tolist(), result[1:].unique().tolist()) == ([4], [7])


def test_a_cache_that_all_sites_read_takes_none_of_the_budget(monkeypatch):
    monkeypatch.setattr(holding, "HELD_BYTES", SITES * ROWS * ROW_BYTES)
    bench, kept = Bench("torch", torch.device("cpu"), sites=SITES), torch.ones(holding.HELD_BYTES)
    with ops.intercepted((rehearsal := Rehearsal(bench.buffers)).take):
        for site in bench.sites:
            site.operands = recurrent_state.OPERANDS
            site.probe({"output": torch.ones(ROWS, WIDTH), "kept": kept})
    assert (len(rehearsal.finish().tables), rehearsal.overwritten) == (1, set())


def test_operands_stay_alive_past_their_scan_until_the_next_site(monkeypatch):
    """A side stream that forked before the scan would not wait for it."""
    monkeypatch.setattr(holding, "HELD_BYTES", 5 * ROWS * ROW_BYTES)
    results, alive = [], []

    def count(site, result):
        results.append(weakref.ref(result))
        alive.append(sum(each() is not None for each in results))

    model = Model()
    model.rehearse()
    model.after = count
    model.capture()
    assert alive == [1, 2, 3, 4, 5] * 2
