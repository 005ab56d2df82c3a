from rig import Fault
from tests.engines.vllm.support.harness import SHORT, served, traced_engine
from tests.helpers import blame


def test_a_missing_seam_is_listed_and_the_rest_is_watched(engines, model, tmp_path):
    expected = engines.served("eager", "0")
    extension = "tests.engines.vllm.support.other_vllm.Extension"
    with traced_engine(model("nvfp4"), tmp_path, worker_extension_cls=extension) as traced:
        assert served(traced.engine) == expected
        _, [incident] = traced.run([SHORT], Fault("decode", layer=2))
        log = traced.engine.log
    assert blame(incident) == ("attention.decode", 2, "computed")
    missing = ["model.layers.1.mlp.experts", "model.layers.2.mlp.experts"]
    assert [each["site"] for each in incident["unwatched"]] == missing
    assert f"not watching {', '.join(missing)}: this vLLM does not have the seam" in log
    assert "2 unwatched" in log
