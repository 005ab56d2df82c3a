"""In a full graph the sites share one scan, and find what a probe at each would have found."""

import itertools
from pathlib import Path
from typing import NamedTuple

import pytest

from rig import Fault
from tests.device.harness import same_bits
from tests.engines.vllm.support.harness import (
    CHUNKED,
    LONG,
    MEDIUM,
    SHORT,
    served,
    snapshot_of,
    traced_engine,
)
from tests.helpers import blame

PROMPTS = [SHORT, LONG, MEDIUM]
FAULTS = {
    ("attention.decode", 0): [Fault("decode", layer=0, min_kv_len=22, times=1)],
    ("attention.decode", 2): [Fault("decode", layer=2, min_kv_len=22, value=float("inf"))],
    ("moe", 2): [Fault("moe", layer=2, min_kv_len=22, row=0), Fault("moe", rows="padding")],
    # Two kernels fail in one step, each for another request.
    ("moe", 1): [Fault("moe", layer=1, min_kv_len=22, row=0), Fault("decode", 2, min_kv_len=22)],
}
COMPILED_KERNELS = {"worker_extension_cls": "ptxsim.in_vllm.Extension"}


class Seen(NamedTuple):
    launches: list
    replies: list
    peak_bytes: int
    incidents: dict
    log: str


def peak_bytes_of_a_prefill(llm):
    import torch
    from vllm import SamplingParams

    llm.reset_prefix_cache()
    with torch.profiler.profile(profile_memory=True) as profile:
        llm.generate([{"prompt_token_ids": CHUNKED[:64]}], SamplingParams(max_tokens=1))
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events if each.name() == "[memory]"))


def observe(traced):
    replies, peak = served(traced.engine), traced.engine.on_llm(peak_bytes_of_a_prefill)
    incidents = {}
    for case, faults in FAULTS.items():
        found = traced.run(PROMPTS, *faults)[1]
        incidents[case] = [
            (each, snapshot_of(each) if any(Path(each["path"]).glob("snap*")) else None)
            for each in found
        ]
    return Seen(traced.launches_in_a_graph(), replies, peak, incidents, traced.engine.log)


@pytest.fixture(scope="module", params=["compiled model", "compiled kernels"])
def ways(request, engines, model, tmp_path_factory):
    def start(scan):
        env = {"NANPROBE_SCAN": scan}
        if request.param == "compiled model":
            return engines.start("full", "1", env=env)
        options = {"mode": "breakable", "env": env | {"NANPROBE_KERNELS": "triton"}}
        folder = tmp_path_factory.mktemp(scan)
        return traced_engine(model("nvfp4"), folder, **options, **COMPILED_KERNELS)

    seen = []
    for scan in ("held", "inline"):
        with start(scan) as traced:
            seen.append(observe(traced))
    return seen


def test_the_setting_decides_what_a_graph_launches(ways):
    held, inline = ways
    assert (held.launches, inline.launches) == (["scan_held"], ["probe"] * 6)
    assert "KernelFaultError" not in held.log + inline.log


def test_holding_changes_no_token_and_next_to_no_memory(ways):
    held, inline = ways
    assert held.replies == inline.replies
    assert 0 < held.peak_bytes <= 1.02 * inline.peak_bytes


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: f"{case[0]}-{case[1]}")
def test_both_ways_give_the_same_incidents_and_the_same_bits(ways, case):
    held, inline = (each.incidents[case] for each in ways)
    assert blame(held[0][0]) == (*case, "computed")
    assert held[0][0]["batch"]["graph_mode"] == "full"
    for (ours, kept), (theirs, expected) in zip(held, inline, strict=True):
        for key in ("origin", "last_clean_site", "cause", "snapshot"):
            assert ours[key] == theirs[key]
        bad = [[each["affected"] for each in one["batch"]["requests"]] for one in (ours, theirs)]
        assert bad[0] == bad[1]
        if expected:
            assert kept.tensors.keys() == expected.tensors.keys()
            for name, saved in expected.tensors.items():
                assert same_bits(kept.tensors[name].tensor, saved.tensor), name


def test_a_site_whose_operand_is_overwritten_keeps_its_own_probe(model, tmp_path):
    extension = "tests.engines.vllm.support.overwriting.Extension"
    options = {"mode": "breakable", "worker_extension_cls": extension}
    with traced_engine(model("nvfp4"), tmp_path, **options) as traced:
        # What is held is scanned first. The one site that follows is not worth a table.
        assert traced.launches_in_a_graph() == ["scan_held", "probe", "probe"]
        assert "overwrites an operand of model.layers.2.self_attn" in traced.engine.log
        for layer in (1, 2):
            _, [incident] = traced.run(PROMPTS, Fault("decode", layer=layer, min_kv_len=22))
            assert blame(incident) == ("attention.decode", layer, "computed")
            assert snapshot_of(incident).tensors["output"].tensor.isnan().any()
