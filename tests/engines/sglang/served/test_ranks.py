"""Two tensor-parallel ranks."""

import pytest

from rig import Fault
from tests.engines.sglang.served.harness import (
    DECODE_GRAPHS,
    LONG,
    NO_PREFILL_GRAPHS,
    PROMPTS,
    SHARED_APART,
    assert_replays,
    bad_request,
    id_of,
    traced_server,
)
from tests.helpers import blame, cli_json


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    flags = [*DECODE_GRAPHS, *NO_PREFILL_GRAPHS, *SHARED_APART]
    with traced_server(model("moe"), tmp_path_factory.mktemp("tp"), flags, ranks=2) as traced:
        yield traced


def test_healthy_padded_traffic_raises_nothing(traced):
    assert traced.run(PROMPTS, *(Fault(x, rows="padding") for x in ("decode", "moe")))[1] == []
    workers = cli_json("status", traced.folder)["workers"]
    assert [(each["rank"], each["state"]) for each in workers] == [(0, "armed"), (1, "armed")]


@pytest.mark.parametrize(("leaf", "kind"), [("decode", "attention.decode"), ("moe", "moe")])
def test_a_fault_on_one_rank_is_blamed_on_it_alone(traced, leaf, kind):
    fault = Fault(leaf, layer=1, rank=1, min_kv_len=22, times=1)
    [reply], [incident] = traced.run([LONG], fault)
    assert (blame(incident), incident["origin"]["rank"]) == ((kind, 1, "computed"), 1)
    assert bad_request(incident) == (id_of(reply), "decode", 22)
    if leaf == "decode":
        assert_replays(traced, incident, fault)
    else:
        assert cli_json("replay", incident["path"])["reference"] == "finite"
