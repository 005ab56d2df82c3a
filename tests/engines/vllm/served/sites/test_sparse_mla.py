"""Sparse MLA under the breakable graphs that it gets, on the backends that vLLM picks itself."""

import math
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from nanprobe.errors import UnavailableError
from nanprobe.operations.sparse.chosen import chosen_by
from nanprobe.reference.agreement import measure
from rig import MTP, Fault, add_draft, checkpoint
from rig.mla_models import INDEX_TOPK, as_sparse
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.audited import AUDIT, serve
from tests.engines.vllm.support.harness import LONG, SHORT, snapshot_of, traced_engine
from tests.helpers import affected, blame, cli_json, evidence, run_cli
from tests.replay import offline

# It takes three steps. The first two are ordinary prefills, and the last must choose its keys.
BEYOND = [3 + place * place % 499 for place in range(INDEX_TOPK + 26)]
FIRST_DECODE = len(BEYOND) + 1
# Each kernel's name for the chosen slots. FlashMLA also gets a block table, which it ignores.
SLOTS = ("indices", "gather_kv_indices", "block_tables", "block_table")


def start(folders, model_type, head_copies=1, **options):
    folder = folders.mktemp("sparse")
    model = checkpoint("moe", folder / "model")
    if "speculative_config" in options:
        add_draft(model)
    as_sparse(model, model_type, head_copies=head_copies)
    return traced_engine(model, folder, mode="breakable", **options)


def run_on_cached(traced, prompts, *faults):
    """Like `traced.run`, but the prefix cache stays as it is. Gives the one incident."""
    for folder in traced.folder.glob("*-step*"):
        shutil.rmtree(folder)
    traced.engine.plant(*faults)
    traced.engine.generate(prompts, max_tokens=1)
    [incident] = traced.incidents()
    return incident


def gaps_after_healthy_traffic(traced):
    """That traffic must leave no incident. Gives the log's lines about what is not watched."""
    assert traced.run([SHORT, LONG, BEYOND])[1] == []
    traced.engine.dummy_step()
    assert traced.incidents() == []
    assert "the wrapper of" not in traced.engine.log
    return [line for line in traced.engine.log.splitlines() if "nanprobe: not watching" in line]


def assert_replayed_as_served(traced, incident, fault):
    """The kernel gets what vLLM gave it, and when sound it agrees with the reference."""
    [served] = traced.engine.witnesses()
    assert offline.replay(incident["path"], fault)["native"] == "reproduced"
    [replayed] = offline.shared().witnesses()
    slots = next(filter(served.__contains__, SLOTS))
    assert torch.equal(replayed[slots], served[slots])
    for name in served.keys() & {"softmax_scale", "sm_scale", "bmm1_scale", "causal", "fa_version"}:
        assert replayed[name] == served[name], name
    heads = snapshot_of(incident).tensors["output"].tensor.shape[1]  # FlashMLA pads them
    outputs = (each["output"][:, :heads] for each in (replayed, served))
    torch.testing.assert_close(*outputs, equal_nan=True)
    assert offline.kernel_agrees(incident["path"])


def spoil_position(traced, position):
    """Spoil one token's slot in layer 1, as an earlier step's stray write would have."""

    def spoil(worker, block, offset):
        import torch

        with torch.inference_mode():
            pages = worker.get_model().model.layers[1].self_attn.kv_cache
            pages.view(torch.uint8)[block, offset, :2] = 0xFF

    traced.engine.on_workers(spoil, *position)


class TestGLMOnBlackwell:
    @pytest.fixture(scope="class")
    @classmethod
    def traced(cls, tmp_path_factory):
        with start(tmp_path_factory, "glm_moe_dsa") as traced:
            yield traced

    def test_healthy_traffic_leaves_nothing(self, traced):
        assert gaps_after_healthy_traffic(traced) == []

    def test_a_decode_is_named_replayed_and_minimised(self, traced, tmp_path):
        """Layer 2 has no indexer. The batch is padded, and runs in a full graph."""
        fault = Fault("decode", layer=2, row=1, min_kv_len=FIRST_DECODE, times=1, witness=True)
        replies, [incident] = traced.run([SHORT, BEYOND], fault, max_tokens=5)
        assert blame(incident) == ("attention.sparse", 2, "computed")
        assert incident["origin"]["backend"] == "FLASHINFER_MLA_SPARSE"
        assert (affected(incident), incident["batch"]["graph_mode"]) == ([replies[1].id], "full")
        assert_replayed_as_served(traced, incident, fault)

        always, small = Fault("decode", rows="all"), tmp_path / "small.safetensors"
        assert offline.script_status(incident["path"], tmp_path, always) == 1
        assert offline.script_status(incident["path"], tmp_path) == 0
        command = "minimize", incident["path"], "-o", small, "--random"
        found = offline.command_json(*command, faults=[always])
        assert (found["requests"], found["kv_len"]) == (1, 1)
        assert offline.kernel_agrees(small)

    @pytest.mark.parametrize(
        ("fault", "site"),
        [
            (Fault("prefill", layer=0, part="new_tokens"), "prefill"),
            (Fault("prefill", layer=1, part="context"), "prefill_context"),
            (Fault("decode", layer=1, min_kv_len=len(BEYOND)), "sparse"),
        ],
    )
    def test_each_route_of_a_prefill_is_named(self, traced, fault, site):
        _, [incident] = traced.run([BEYOND], fault, max_tokens=1)
        assert incident["origin"]["site"] == f"model.layers.{fault.layer}.self_attn.{site}"
        assert incident["cause"] == "computed"

    @pytest.mark.parametrize("leaf", ["cache_write", "indexer"])
    @pytest.mark.parametrize(("min_kv_len", "phase"), [(0, "prefill"), (22, "decode")])
    def test_a_fault_before_attention_is_not_blamed_on_it(self, traced, leaf, min_kv_len, phase):
        fault = Fault(leaf, layer=1, min_kv_len=min_kv_len, times=1, row=0)
        replies, [incident] = traced.run([LONG, LONG[::-1]], fault, logprobs=1)
        assert [each["phase"] for each in incident["batch"]["requests"] if each["affected"]] == [
            phase
        ]
        if leaf == "cache_write":
            assert blame(incident) == ("kv_write", 1, "computed")
            return
        assert blame(incident) == ("attention.indexer", 1, "bad_input")
        assert "index_query" in evidence(incident)
        assert "wrong keys" in evidence(incident)
        assert "nan" not in str([reply.logprobs for reply in replies])  # it shows nowhere else
        for command in ("show", "replay"):
            cli_json(command, incident["path"])
        report = traced.folder.parent / f"{phase}.html"
        assert run_cli("report", incident["path"], "-o", report).exit_code == 0

    @pytest.mark.parametrize("name", ["wq_b", "wk", "weights_proj", "k_norm"])
    def test_a_bad_weight_of_the_indexer_is_named(self, traced, name):
        name = f"model.layers.1.self_attn.indexer.{name}.weight"
        with traced.edited_weight(name, lambda weight: weight.view(-1)[:1].fill_(math.nan)):
            _, [incident] = traced.run([SHORT], max_tokens=2)
        assert blame(incident) == ("attention.indexer", 1, "bad_weight")
        assert name in evidence(incident)

    @pytest.mark.parametrize("name", ["input_layernorm", "self_attn.q_b_proj"])
    def test_the_indexer_is_not_blamed_for_a_fault_that_is_not_its_own(self, traced, name):
        """A prompt of one token is a decode, in which attention's probe scans for the indexer."""
        name = f"model.layers.1.{name}.weight"
        with traced.edited_weight(name, lambda weight: weight.view(-1)[:1].fill_(math.nan)):
            _, [incident] = traced.run([SHORT[:1]], max_tokens=1)
        assert blame(incident) == ("attention.sparse", 1, "bad_weight")
        assert name in evidence(incident)

    def test_only_a_chosen_slot_is_blamed(self, traced):
        """Each run finds the prompt's first two pages in the prefix cache."""
        prompt = BEYOND[: INDEX_TOPK + 1]
        traced.run([BEYOND], max_tokens=1)
        fault, run = Fault("decode", layer=1, times=1), partial(run_on_cached, traced, [prompt])
        snapshot = snapshot_of(run(fault))
        chosen = chosen_by(snapshot, snapshot.bad_row_numbers).positions[0].tolist()
        [passed_over] = set(range(len(prompt))) - set(chosen)
        table, size = snapshot.tensors["block_table"].tensor[0], snapshot.scalars["page_size"]
        spoil_position(traced, (int(table[passed_over // size]), passed_over % size))
        assert blame(run(fault)) == ("attention.sparse", 1, "computed")
        spoil_position(traced, (block := int(table[min(chosen) // size]), min(chosen) % size))
        assert blame(incident := run()) == ("attention.sparse", 1, "cache")
        assert f"non-finite: block {block}, offset {min(chosen) % size}." in evidence(incident)

    def test_a_reader_of_a_spoilt_prefix_is_linked_to_its_writer(self, traced):
        """The top-k covers the reader whole, so it is sure to choose the bad slot."""
        fault = Fault("cache_write", layer=1, times=1, row=5)
        _, [writer] = traced.run([BEYOND[:70]], fault, max_tokens=1)
        traced.engine.generate([[*BEYOND[:64], *SHORT]], max_tokens=1)
        [reader] = [each for each in traced.incidents() if each["id"] != writer["id"]]
        assert blame(writer) == ("kv_write", 1, "computed")
        assert blame(reader) == ("attention.sparse", 1, "cache")
        assert "offset 5." in evidence(reader)
        assert reader["links"] == [{"relation": "written_by", "incident": writer["id"]}]

    def test_a_decode_step_launches_twice_a_layer(self, traced):
        assert 2 * 3 < traced.launches_in_a_decode() <= 2 * 3 + 6

    def test_healthy_calls_agree_with_their_references(self, traced):
        healthy.check(traced, {"sparse": "FP8", "kv_write": "FP8", "prefill": "bf16"})

    def test_the_reference_needs_the_chosen_slots_and_no_others(self, traced):
        fault = Fault("decode", layer=1, min_kv_len=len(BEYOND), times=1)
        _, [incident] = traced.run([BEYOND], fault, max_tokens=1)
        snapshot = snapshot_of(incident)
        row = torch.tensor([snapshot.live_rows - 2])  # the last but one, which has no fault
        pages = snapshot.tensors["kv_cache"].tensor.view(torch.uint8)
        is_unused = torch.ones(pages.shape[:2], dtype=torch.bool)
        is_unused.view(-1)[chosen_by(snapshot, row).places] = False
        assert int((~is_unused).sum()) == INDEX_TOPK < len(BEYOND) - 1
        pages[is_unused] = 0xFF
        assert measure(snapshot, row).agrees
        snapshot.tensors["block_ids"].tensor[-1] = 9999  # as if that page had not fitted
        with pytest.raises(UnavailableError, match="chosen KV slots were not kept"):
            measure(snapshot, row)


class TestDeepSeekOnTwoHoppers:
    @pytest.fixture(scope="class")
    @classmethod
    def traced(cls, tmp_path_factory):
        options = {"tensor_parallel_size": 2, "gpu": "H200", "max_num_seqs": 9}
        options["attention_config"] = {"sparse_mla_shard_q_min_tokens": 20}
        with start(tmp_path_factory, "deepseek_v32", **options) as traced:
            yield traced

    def test_healthy_traffic_leaves_nothing(self, traced):
        assert gaps_after_healthy_traffic(traced) == []

    def test_a_decode_is_named_and_replayed(self, traced, tmp_path):
        fault = Fault("decode", layer=1, rank=1, row=1, min_kv_len=22, times=1, witness=True)
        _, [incident] = traced.run([SHORT, LONG], fault)
        assert blame(incident) == ("attention.sparse", 1, "computed")
        assert (incident["origin"]["rank"], incident["origin"]["backend"]) == (
            1,
            "FLASH_ATTN_MLA_SPARSE",
        )
        assert_replayed_as_served(traced, incident, fault)
        for backend in ("FLASH_ATTN_MLA_SPARSE_FA4", "FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE"):
            assert offline.kernel_agrees(incident["path"], "--backend", backend)
        offline.assert_one_file_test(incident["path"], tmp_path, Fault("decode", rows="all"))

    @pytest.mark.parametrize(("rank", "row"), [(0, -1), (1, 0)])
    def test_a_prefill_that_the_ranks_share_is_named_on_the_one_that_computed_it(
        self, traced, rank, row
    ):
        """Rank 0 has the first and last quarters of the step's rows, and rank 1 the middle."""
        fault = Fault("decode", layer=1, rank=rank, row=row, min_kv_len=len(BEYOND))
        _, [incident] = traced.run([BEYOND], fault, max_tokens=1)
        assert blame(incident) == ("attention.sparse", 1, "computed")
        assert (incident["origin"]["rank"], len(incident["victims"])) == (rank, 1)
        snapshot = snapshot_of(incident)
        assert snapshot.tensors["output"].tensor.shape[1] == 4  # both ranks' heads
        position = int(chosen_by(snapshot, snapshot.bad_row_numbers).own_position)
        assert position == (len(BEYOND) - 1, INDEX_TOPK + 6)[rank]
        assert offline.kernel_agrees(incident["path"])

    def test_a_shared_prefill_beside_a_decode_hits_its_own_request(self, traced):
        """A prompt with one new token is a decode. It has a call of its own, with no row 3."""
        traced.run([BEYOND], max_tokens=1)
        fault = Fault("decode", layer=1, rank=1, row=3)
        incident = run_on_cached(traced, [BEYOND[: INDEX_TOPK + 1], BEYOND], fault)
        assert blame(incident) == ("attention.sparse", 1, "computed")
        assert [each["affected"] for each in incident["batch"]["requests"]] == [False, True]
        assert offline.kernel_agrees(incident["path"])

    def test_a_shared_step_with_many_prompts_is_watched_whole(self, traced):
        traced.run([BEYOND], max_tokens=1)
        prompts = [[*BEYOND[:INDEX_TOPK], first, *SHORT] for first in range(9)]
        incident = run_on_cached(traced, prompts, Fault("decode", layer=1, rank=1))
        assert incident["origin"]["site"] == "model.layers.1.self_attn.sharded_prefill"
        assert (incident["cause"], len(affected(incident))) == ("unknown", 1)
        assert "other ranks' operands" in evidence(incident)

    def test_a_kernel_that_reads_the_null_block_is_suspected(self, traced):
        spoil_position(traced, (0, 0))
        _, incidents = traced.run([SHORT], Fault("decode", defect="reads_null_block"), max_tokens=1)
        blames = {blame(each) for each in incidents}
        assert blames == {("kv_write", 1, "cache_tail"), ("attention.sparse", 1, "cache_tail")}


class TestDeepSeekOnBlackwell:
    """With 8 or 16 heads on a rank, vLLM picks FA4. The audit is on."""

    @pytest.fixture(scope="class")
    @classmethod
    def traced(cls, tmp_path_factory):
        with start(tmp_path_factory, "deepseek_v32", head_copies=2, env=AUDIT) as traced:
            yield traced

    def test_healthy_traffic_leaves_nothing(self, traced):
        assert gaps_after_healthy_traffic(traced) == []

    @pytest.mark.parametrize("min_kv_len", [len(BEYOND), FIRST_DECODE], ids=["prefill", "decode"])
    def test_a_fault_is_named_and_replayed(self, traced, min_kv_len):
        """This backend gives a prefill to FlashInfer's kernel, and so must a replay."""
        fault = Fault("decode", layer=1, min_kv_len=min_kv_len, times=1, witness=True)
        _, [incident] = traced.run([BEYOND], fault, max_tokens=2)
        assert blame(incident) == ("attention.sparse", 1, "computed")
        assert incident["origin"]["backend"] == "FLASH_ATTN_MLA_SPARSE_FA4"
        assert_replayed_as_served(traced, incident, fault)

    def test_the_audit_names_finite_garbage(self, traced):
        traced.run([BEYOND], max_tokens=1)
        figures = traced.engine.on_llm(serve, [BEYOND], 24)
        assert (figures.audits >= 20, figures.skipped, traced.incidents()) == (True, 0, [])
        traced.engine.plant(Fault("decode", layer=2, value=0.5))
        traced.engine.on_llm(serve, [BEYOND], 24)
        [incident] = traced.incidents()
        assert blame(incident) == ("attention.sparse", 2, "mismatch")


class TestGeneralLayerOnBlackwell:
    """Other sparse models use vLLM's `MLAAttention`. With 32 heads, vLLM picks FlashMLA."""

    @pytest.fixture(scope="class")
    @classmethod
    def traced(cls, tmp_path_factory):
        with start(tmp_path_factory, "deepseek_v3", head_copies=8) as traced:
            yield traced

    def test_healthy_traffic_leaves_nothing_and_the_indexer_is_listed(self, traced):
        [gap] = gaps_after_healthy_traffic(traced)
        assert "layers.0.self_attn.indexer" in gap

    @pytest.mark.parametrize("min_kv_len", [len(BEYOND), FIRST_DECODE], ids=["prefill", "decode"])
    def test_a_fault_is_named_and_replayed(self, traced, min_kv_len):
        fault = Fault("decode", layer=1, min_kv_len=min_kv_len, times=1, witness=True)
        _, [incident] = traced.run([BEYOND], fault, max_tokens=2)
        assert blame(incident) == ("attention.sparse", 1, "computed")
        assert incident["origin"]["backend"] == "FLASHMLA_SPARSE"
        assert_replayed_as_served(traced, incident, fault)

    @pytest.mark.parametrize("min_kv_len", [0, 22], ids=["prefill", "decode"])
    def test_a_bad_write_is_not_blamed_on_attention(self, traced, min_kv_len):
        fault = Fault("cache_write", layer=1, min_kv_len=min_kv_len, times=1)
        _, [incident] = traced.run([LONG], fault)
        assert blame(incident) == ("kv_write", 1, "computed")


class TestPackedCacheOnHopper:
    """An FP8 cache is `fp8_ds_mla` there, whose slots are bytes. This engine also speculates."""

    @pytest.fixture(scope="class")
    @classmethod
    def traced(cls, tmp_path_factory):
        # Each prompt takes one step, since the rig cannot gather context from this format.
        options = {"gpu": "H200", "kv_cache_dtype": "fp8", "max_num_batched_tokens": 192}
        with start(tmp_path_factory, "deepseek_v32", speculative_config=MTP, **options) as traced:
            yield traced

    def test_healthy_traffic_leaves_nothing_and_the_null_block_is_listed(self, traced):
        [gap] = gaps_after_healthy_traffic(traced)
        assert "the null block" in gap

    def test_a_decode_is_named_and_replayed(self, traced, tmp_path):
        fault = Fault("decode", layer=1, row=1, min_kv_len=FIRST_DECODE, times=1, witness=True)
        _, [incident] = traced.run([BEYOND], fault, max_tokens=2)
        assert blame(incident) == ("attention.sparse", 1, "computed")
        assert incident["origin"]["backend"] == "FLASHMLA_SPARSE"
        assert_replayed_as_served(traced, incident, fault)
        offline.assert_one_file_test(incident["path"], tmp_path, Fault("decode", rows="all"))

    @pytest.mark.parametrize("min_kv_len", [0, 5], ids=["prefill", "decode"])
    def test_a_bad_write_is_named_when_it_is_read(self, traced, min_kv_len):
        fault = Fault("cache_write", layer=1, min_kv_len=min_kv_len, times=1)
        _, [incident] = traced.run([SHORT], fault)
        assert blame(incident) == ("kv_write", 1, "computed")

    @pytest.mark.parametrize(
        ("leaf", "kind", "cause"),
        [("decode", "sparse", "computed"), ("indexer", "indexer", "bad_input")],
    )
    def test_a_fault_in_the_drafts_layer_is_the_drafts(self, traced, leaf, kind, cause):
        fault = Fault(leaf, draft=True, row=0, min_kv_len=len(SHORT) + 1, times=1)
        _, [incident] = traced.run([SHORT], fault, max_tokens=2)
        assert blame(incident) == (f"attention.{kind}", 3, cause)
        assert incident["origin"]["model"] == "draft"

    def test_the_drafts_later_pass_is_named_and_agrees_with_the_reference(self, traced):
        """In the first pass, the second fault overwrites the NaN."""
        nan = Fault("decode", draft=True, row=0, times=2)
        _, [incident] = traced.run([SHORT], nan, replace(nan, value=0, times=1))
        assert blame(incident) == ("attention.sparse", 3, "computed")
        assert snapshot_of(incident).live_rows == 1
        assert offline.kernel_agrees(incident["path"])
