"""Blocks of a model's own make on two ranks: compiled, and under sequence parallelism."""

import contextlib
import math

import pytest

from rig import as_qwen3, checkpoint
from tests.engines.vllm.support.generated_code import probed_producers, traced_graphs
from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.helpers import affected, blame, evidence


def start(folder, mode):
    return traced_engine(
        as_qwen3(checkpoint("dense", folder / "model")),
        folder,
        mode=mode,
        load_format="dummy",
        tensor_parallel_size=2,
        worker_extension_cls="tests.engines.vllm.support.own_blocks.Extension",
    )


@contextlib.contextmanager
def bad_rows(traced, module, rows, rank=1):
    def fill(worker, value):
        if worker.rank == rank:
            worker.get_model().model.layers[1].get_submodule(module).fault[rows] = value

    traced.engine.on_workers(fill, math.nan)
    try:
        yield
    finally:
        traced.engine.on_workers(fill, 0)


class TestCompiled:
    @pytest.fixture(scope="class")
    @classmethod
    def traced(cls, tmp_path_factory):
        with start(tmp_path_factory.mktemp("own"), "full") as traced:
            yield traced

    def test_a_mixer_is_blamed_on_its_rank_before_the_all_reduce(self, traced):
        assert traced.run([SHORT, MEDIUM, LONG], max_tokens=2)[1] == []
        with bad_rows(traced, "self_attn.core", slice(10, 11)):
            replies, [incident] = traced.run([SHORT, LONG], max_tokens=1)
        assert (blame(incident), incident["origin"]["rank"]) == (("mixer", 1, "computed"), 1)
        assert affected(incident) == [replies[1].id]
        assert snapshot_of(incident).tensors.keys() >= {"input", "output", "enter.weight"}
        # Traced code shows no place outside a fusion pattern at which this one ends.
        assert [each["site"] for each in incident["unwatched"]] == ["model.layers.1.mlp"]

    def test_no_probe_reads_what_an_all_reduce_made(self, traced):
        graphs = traced_graphs(traced.engine.folder / "cache")
        producers = [each for graph in graphs for each in probed_producers(graph)]
        assert all("torch.ops.vllm.all_reduce" in graph for graph in graphs)
        assert len(producers) == 2 * 3 * 2  # ranks, sites in traced code, operands
        assert not [each for each in producers if each.startswith("torch.ops.vllm.all_reduce")]


class TestSequenceParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def traced(cls, tmp_path_factory):
        with start(tmp_path_factory.mktemp("own"), "breakable") as traced:
            yield traced

    def test_the_second_rank_blames_the_request_that_owns_its_row(self, traced):
        # The 46 tokens are padded to 48, so rank 1 has those from 24 on.
        with bad_rows(traced, "mlp", slice(20, 21)):
            replies, [incident] = traced.run([MEDIUM, LONG, LONG[::-1]], max_tokens=1)
        assert (blame(incident)[:2], incident["origin"]["rank"]) == (("feed_forward", 1), 1)
        assert (affected(incident), incident["unwatched"]) == ([replies[2].id], [])
        assert (snapshot_of(incident).row_base, snapshot_of(incident).bad_rows) == (24, [20])

    @pytest.mark.parametrize("prompt", [LONG, [5]])
    def test_the_second_ranks_padding_is_not_taken_for_live_rows(self, traced, prompt):
        with bad_rows(traced, "mlp", slice(None)):
            assert traced.run([prompt], max_tokens=2)[1] == []

    def test_a_result_that_was_summed_names_the_layer_and_no_cause(self, traced):
        with bad_rows(traced, "self_attn.core", slice(10, 11)):
            replies, incidents = traced.run([SHORT, LONG], max_tokens=1)
        assert {blame(each) for each in incidents} == {("mixer", 1, "unknown")}
        assert affected(incidents[0]) == [replies[1].id]
        assert "the other ranks' parts of the output" in evidence(incidents[0])
