"""Tracing goes off, on and off again, and changes level, over one compile cache."""

import re

import pytest

from rig import Fault
from tests.engines.vllm.support.generated_code import inductor_probe_buffers, traced_graphs
from tests.engines.vllm.support.harness import SHORT, served
from tests.helpers import blame

FROM_CACHE = "Directly load AOT compilation"
MLP = "model.layers.0.mlp"


@pytest.fixture(params=["full", "compiled"], ids=["default-folder", "chosen-folder"])
def mode(request, engines):
    """A mode whose cache has seen a plain start and then a traced one."""
    for switch in ("0", "1"):
        engines.served(request.param, switch)
    return request.param


only_default = pytest.mark.parametrize("mode", ["full"], indirect=True)


def first_site_for_a_bad_mlp(traced):
    with traced.bad_weight(f"{MLP}.down_proj.weight"):
        [incident] = traced.run([SHORT], max_tokens=1)[1]
    assert incident["unwatched"] == []
    return incident["origin"]["site"]


def reorders(worker):
    from torch._inductor import config

    return config.reorder_for_peak_memory


def tuning_key(worker):
    """The name under which vLLM keeps the kernels that FlashInfer's tuning chose."""
    from vllm.model_executor.warmup.flashinfer_autotune_cache import flashinfer_autotune_cache_hash

    return flashinfer_autotune_cache_hash(worker.model_runner)


def test_off_again_loads_the_plain_entry_and_traces_nothing(engines, mode):
    with engines.start(mode, "0") as plain:
        assert served(plain.engine) == engines.served(mode, "0")
        plain.engine.plant(Fault("decode", layer=0))
        assert plain.engine.generate([SHORT])[0].text.endswith("!!!")
        assert FROM_CACHE in plain.engine.log
        assert "nanprobe:" not in plain.engine.log
    assert not plain.folder.exists()


@only_default
def test_the_probe_is_compiled_whole_and_on_its_own_buffers(engines, mode):
    # vLLM compiles with fullgraph=True, so a graph break would have stopped the start.
    assert traced_graphs(engines.cache(mode))
    buffers = inductor_probe_buffers(engines.cache(mode))
    assert buffers
    # A clone would be a `buf`. These are the graph's own inputs.
    assert all(re.fullmatch(r"arg\d+_1", name) for pair in buffers for name in pair)


@only_default
def test_each_level_gets_its_own_probes(engines, mode):
    with engines.start(mode, "deep") as traced:
        assert first_site_for_a_bad_mlp(traced) == f"{MLP}.down_proj"
        assert "may slow serving" in traced.engine.log
        assert traced.engine.on_workers(reorders) == [False]
        tuning = traced.engine.on_workers(tuning_key)
        assert traced.run([SHORT, SHORT], Fault("moe", rows="padding"))[1] == []
    with engines.start(mode, "standard") as traced:
        assert FROM_CACHE in traced.engine.log
        assert first_site_for_a_bad_mlp(traced) == MLP
        assert traced.engine.on_workers(tuning_key) == tuning
    with engines.start(mode, "light") as traced:
        assert FROM_CACHE in traced.engine.log  # the plain entry
        assert traced.engine.on_workers(tuning_key) == tuning
        assert first_site_for_a_bad_mlp(traced) == "final_hidden_states"
        [incident] = traced.run([SHORT], Fault("decode", layer=1))[1]
        assert (blame(incident), incident["repeats"]["count"]) == (("module", None, "bad_input"), 0)
