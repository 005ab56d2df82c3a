import subprocess
import sys

import pytest
from safetensors.torch import load_file

from rig import Engine, RigError, checkpoint, environment


def test_importing_the_rig_leaves_vllm_and_nanprobe_alone():
    check = "import rig, sys; print([m for m in ('vllm', 'nanprobe') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"


def test_the_platform_is_on_only_inside_an_engine(monkeypatch, tmp_path):
    assert environment.platform_plugin() is None
    code = "from rig.environment import platform_plugin; print(platform_plugin())"
    env = environment.child_environment(tmp_path, None, {environment.GPU: "B200"})
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.strip() == "rig.inside.platform.RigPlatform"


def test_an_engine_inherits_no_tracing_and_no_proxy(monkeypatch, tmp_path):
    for name in ("NANPROBE", "NANPROBE_DIR", "http_proxy", "KEPT"):
        monkeypatch.setenv(name, "inherited")
    env = environment.child_environment(tmp_path, None, {"NANPROBE": "given"})
    assert [name for name, value in env.items() if value == "inherited"] == ["KEPT"]
    assert env["NANPROBE"] == "given"


def test_a_failed_start_shows_the_log(tmp_path):
    model = checkpoint("dense", tmp_path / "model")
    # Python itself refuses this value, so the test does not wait for vLLM's imports.
    engine = Engine(model, tmp_path, env={"PYTHONHASHSEED": "nonsense"})
    with pytest.raises(RigError, match=r"(?s)process died.*PYTHONHASHSEED"), engine:
        pass


def test_an_edit_changes_only_what_it_touches(tmp_path):
    name = "model.layers.1.mlp.experts.2.down_proj.weight_global_scale"
    plain = checkpoint("nvfp4", tmp_path / "plain")
    edited = checkpoint("nvfp4", tmp_path / "edited", edit=lambda weights: weights[name].zero_())
    before, after = (load_file(folder / "model.safetensors") for folder in (plain, edited))
    assert [key for key in before if not before[key].float().equal(after[key].float())] == [name]
