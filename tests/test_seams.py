"""tools/seams.py, on small wheels. `make test-compat` runs it on vLLM's."""

import zipfile

import pytest
from click.testing import CliRunner

import seams

PLUGIN = """
from vllm.layers import Attention
observe(runner, "prepare", after=lambda batch: batch.lengths)
SINGLE = {"Drafter"}
"""
FIRST = {
    "layers/__init__": "class Attention: ...",
    "base": "class Base:\n def __init__(self): self.lengths = self.unread = 0",
    "runner": "from vllm.base import Base\nclass Runner(Base):\n def prepare(self, a, b): ...",
    "draft": "class Drafter: ...",
}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs it on two releases. The second has this edit."""
    (tmp_path / "plugin.py").write_text(PLUGIN)
    monkeypatch.setattr(seams, "PLUGIN", tmp_path)
    monkeypatch.setattr(seams, "RECORD", tmp_path / "seams.toml")

    def run(old, new, listed=()):
        for release, edit in (("1", ("", "")), ("2", (old, new))):
            with zipfile.ZipFile(tmp_path / f"vllm-{release}-any.whl", "w") as wheel:
                for name, source in FIRST.items():
                    wheel.writestr(f"vllm/{name}.py", source.replace(*edit))
        record = f'parts.Runner = "runner:Runner"\nchanges = {{ 1 = [], 2 = {list(listed)} }}'
        seams.RECORD.write_text(record)
        result = CliRunner().invoke(seams.main, ["--wheels", str(tmp_path)], catch_exceptions=False)
        return result.exit_code, [line.strip() for line in result.output.splitlines()[1:]]

    return run


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("a, b", "a, c, b", "~ Runner.prepare +c"),
        ("a, b", "b, a", "~ Runner.prepare +b -b"),
        ("def prepare", "def other", "- Runner.prepare(a, b)"),
        ("lengths", "sizes", "- Runner.lengths"),
        ("class Runner", "class Other", "- Runner"),
        ("Attention", "Other", "- vllm.layers.Attention"),
        ("Drafter", "Other", "- class Drafter"),
    ],
)
def test_a_change_to_what_the_plugin_names_fails_until_it_is_listed(check, old, new, change):
    assert check(old, new) == (1, [f'"{change}",'])
    assert check(old, new, [change]) == (0, [])


def test_other_changes_pass(check):
    assert check("unread", "other") == (0, [])


def test_a_listed_change_that_did_not_happen_fails(check):
    assert check("", "", ["- Runner"]) == (1, ['"- Runner",  # listed, but not found'])
