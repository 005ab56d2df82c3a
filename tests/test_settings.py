from pathlib import Path

import pytest

from nanprobe import settings
from nanprobe.errors import SettingsError
from tests.helpers import run_python

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.mark.parametrize("switch", ["1", "TRUE", "On", "yes", " standard "])
def test_the_switch_on(switch):
    assert settings.is_on({"NANPROBE": switch})
    assert settings.load({"NANPROBE": switch}).level == "standard"


@pytest.mark.parametrize("switch", ["", "0", "False", "OFF", "no"])
def test_the_switch_off(switch):
    assert not settings.is_on({"NANPROBE": switch})


def test_when_off_the_plugin_imports_nothing_heavy():
    code = """
from importlib.metadata import entry_points
[plugin] = entry_points(group="vllm.general_plugins", name="nanprobe")
plugin.load()()
"""
    done = run_python(code, without=["torch", "numpy", "h5py", "vllm", "click", "rich"])
    assert (done.returncode, done.stderr) == (0, "")


def test_the_examples_load_and_production_is_the_defaults():
    assert settings.load({"NANPROBE": str(CONFIGS / "production.toml")}) == settings.Settings()
    assert settings.load({"NANPROBE": str(CONFIGS / "hunt.toml")}).arena_size == 2 << 30


def test_variables_outrank_the_file_and_arguments_outrank_both():
    environ = {"NANPROBE": str(CONFIGS / "hunt.toml"), "NANPROBE_LEVEL": "light"}
    assert settings.load(environ).level == "light"
    assert settings.load(environ, level="standard", dir=None).level == "standard"


def test_the_default_folder_is_under_the_state_folder(tmp_path):
    assert settings.load({}).dir == tmp_path / "state" / "nanprobe"


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("2 GB", 2 * 10**9), ("1.5gi", 3 << 29), ("2097152", 2 << 20)],
)
def test_sizes(text, size):
    assert settings.load({"NANPROBE_ARENA_SIZE": text}).arena_size == size


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (path := tmp_path / "my settings.toml").write_bytes(
        '# é\r\nlevel = "deep"\r\n'.encode(encoding)
    )
    assert settings.load({"NANPROBE": str(path)}).level == "deep"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("NANPROBE", "standrd", ["NANPROBE", "light, standard, deep", "TOML"]),
        ("NANPROBE_LEVEL", "full", ["level", "light, standard, deep"]),
        ("NANPROBE_KERNELS", "cuda", ["kernels", "auto, triton, torch"]),
        ("NANPROBE_ARENA_SIZE", "256", ["arena_size", "512MiB"]),
        ("NANPROBE_TIMELINE_STEPS", "2.5", ["timeline_steps", "1 to 10000"]),
        ("NANPROBE_SNAPSHOT_INTERVAL", "nan", ["snapshot_interval", "seconds"]),
        ("NANPROBE_DIR", __file__, ["dir", "folder"]),
        ("NANPROBE_LEVL", "deep", ["NANPROBE_LEVL", "Did you mean level?"]),
        ("NANPROBE_ARENA", "1GiB", ["Did you mean arena_size?"]),
    ],
)
def test_a_wrong_variable_gives_the_key_the_value_and_the_choices(name, value, words):
    with pytest.raises(SettingsError) as raised:
        settings.load({name: value})
    assert all(word in str(raised.value) for word in (value, *words))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("level = 3", "level cannot be 3"),
        ("timeline_steps = true", "timeline_steps cannot be True"),
        ("dir = 7", "dir cannot be 7"),
        ("arena-size = '1GiB'", "Did you mean arena_size"),
        ("level = deep", "not valid TOML.*line 1"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    (path := tmp_path / "wrong.toml").write_text(text)
    with pytest.raises(SettingsError, match=message) as raised:
        settings.load({"NANPROBE": str(path)})
    assert str(path) in str(raised.value)


def test_what_kubernetes_sets_for_a_service_is_ignored():
    environ = {"NANPROBE_PORT": "tcp://x", "NANPROBE_SERVICE_HOST": "x"}
    assert settings.load(environ) == settings.Settings()
