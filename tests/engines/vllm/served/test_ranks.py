"""Several ranks write on their own, and the origin is found offline."""

import contextlib
import time

from rig import Fault
from tests.engines.vllm.support.harness import LONG, SHORT, traced_engine
from tests.engines.vllm.support.serving import busy_folder, metrics, serve, wait_for_incidents
from tests.helpers import affected, blame, cli_json, wait_until


def test_pipeline_stages(model, tmp_path):
    with traced_engine(model("nvfp4"), tmp_path, pipeline_parallel_size=2) as traced:
        assert traced.run([SHORT, LONG])[1] == []
        replies, [early] = traced.run([SHORT, LONG], Fault("decode", layer=0, min_kv_len=22))
        _, [late] = traced.run([SHORT, LONG], Fault("prefill", layer=2, min_kv_len=20))
    assert (blame(early), early["origin"]["rank"]) == (("attention.decode", 0, "computed"), 0)
    assert affected(early) == [replies[1].id]
    assert [(each["rank"], each["cause"]) for each in early["victims"]] == [(1, "bad_input")]
    assert (blame(late), late["origin"]["rank"]) == (("attention.prefill", 2, "computed"), 1)
    assert late["victims"] == late["unwatched"] == []


def test_data_parallel_replicas_their_idle_steps_and_an_engine_that_raises(model, tmp_path):
    env = {"VLLM_RAISE_ON_LOGIT_NANS": "1"}
    with serve(model("nvfp4"), tmp_path, env, data_parallel_size=2) as server:
        assert server.complete(SHORT, dp_rank=1)[0] == 200  # so that it has had live rows
        server.plant(Fault("decode", dp_rank=1, rows="all", witness=True))
        assert server.complete(LONG, dp_rank=0, logprobs=1)[0] == 200
        assert server.witnesses()  # replica 1 ran dummy steps, and every row of them was NaN

        # Several API servers share a registry of another kind.
        wait_until(lambda: metrics(server).get(("nanprobe_state", "1", "armed")))

        server.plant(Fault("prefill", layer=1, dp_rank=1))
        with busy_folder(tmp_path / "incidents"):
            with contextlib.suppress(ConnectionError):
                assert server.complete(LONG, dp_rank=1, logprobs=1)[0] == 500
            wait_until(lambda: "EngineCore encountered a fatal error" in server.log)
            time.sleep(1)  # time enough to exit, for an engine that did not wait
        wait_for_incidents(server, 1)
    [incident] = cli_json("list", tmp_path / "incidents")
    assert (blame(incident), incident["origin"]["rank"]) == (
        ("attention.prefill", 1, "computed"),
        1,
    )
    assert (incident["victims"], incident["environment"]["parallel"]["dp_rank"]) == ([], 1)
    assert incident["snapshot"]["state"] == "complete"
