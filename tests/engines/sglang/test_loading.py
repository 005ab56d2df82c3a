"""How nanprobe gets into SGLang, and what `doctor` says of that. No SGLang is installed here."""

import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

from nanprobe.engines.sglang.profile import PROFILE


@pytest.fixture(scope="module")
def start_up_line(pytestconfig, tmp_path_factory):
    """From a wheel of the project's own recipe."""
    source = tmp_path_factory.mktemp("source")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "nanprobe"):
        (source / name).symlink_to(pytestconfig.rootpath / name)
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(*source.glob("*.whl")) as wheel:
        return wheel.read("nanprobe.pth").decode()


@pytest.mark.parametrize(
    ("switch", "has_plugins", "loaded"),
    [
        ("", False, []),
        ("0", False, ["nanprobe.engines.sglang"]),
        ("1", True, ["nanprobe.engines.sglang"]),  # which leaves the choice to SGLANG_PLUGINS
        ("1", False, ["nanprobe.engines.sglang", "nanprobe.engines.sglang.processes"]),
    ],
)
def test_the_start_up_file_acts_only_in_a_fork_and_only_when_on(
    start_up_line, tmp_path, monkeypatch, switch, has_plugins, loaded
):
    (tmp_path / "sglang/srt" / ("plugins" if has_plugins else "")).mkdir(parents=True)
    (tmp_path / "sglang/__init__.py").touch()
    monkeypatch.setenv("NANPROBE", switch)
    code = f"{start_up_line}import sglang, sys; print(*sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert [name for name in modules if name.startswith("nanprobe.engines.")] == loaded
    assert ("nanprobe" in modules, "torch" in modules) == (bool(loaded), False)


@pytest.mark.parametrize(
    ("installed", "allowed", "status", "words"),
    [
        (None, "", "skipped", "not installed"),
        ("sglang", "", "ok", "beside SGLang 1.0"),
        ("sglang", "other, nanprobe", "ok", "beside SGLang 1.0"),
        ("sglang", "other", "failed", "leaves nanprobe out"),
        ("sglang-kt", "", "failed", "install nanprobe without -e"),
    ],
)
def test_doctor(tmp_path, monkeypatch, installed, allowed, status, words):
    if installed:
        (info := tmp_path / f"{installed.replace('-', '_')}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {installed}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SGLANG_PLUGINS", allowed)
    assert metadata.entry_points(group="sglang.srt.plugins", name="nanprobe")
    [check] = (each() for each in PROFILE.checks)
    assert (check.status, words in check.detail) == (status, True), check
