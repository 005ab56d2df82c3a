"""What is printed of `nanprobe.attach`'s incidents is in the words of its users."""

import html
import math
import re

import pytest
import torch
from torch import nn

import nanprobe
from tests.helpers import GOLDEN, cli_json, run_cli
from tests.reports.incidents import report

SERVERS_WORDS = re.compile(
    r"(?i)\b(steps?|prefills?|decodes?|phase|requests?|KV length|ranks?|graphs?|padd\w+|serv\w+|"
    r"workers?|layer \d+ \d+)\b"
)


class Spoil(nn.Module):
    def forward(self, x):
        return torch.where(x.abs() > 1e6, math.nan, x)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Long samples fail, among many short healthy ones, so that triage has a pattern to tell."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2)]
    model = nn.ModuleDict({"layers": nn.Sequential(*blocks, nn.Sequential(Spoil()))})
    model.forward = model["layers"].forward
    path = tmp_path_factory.mktemp("attached")
    with nanprobe.attach(model, directory=path), torch.no_grad():
        for _ in range(8):
            for _ in range(10):
                model(torch.full((2, 3, 4), 6000.0))
            model(torch.tensor([1.0, 1e9]).view(2, 1, 1).expand(2, 40, 4))
    return path


def servers_words(text, folder):
    return SERVERS_WORDS.findall(text.replace(str(folder), "").replace(".workers", ""))


@pytest.mark.parametrize("command", ["show", "list", "triage"])
def test_the_commands(folder, command):
    printed = run_cli(command, folder).stdout
    assert "sequence length" in printed
    assert servers_words(printed, folder) == []


def test_triage_tells_its_pattern_in_them(folder):
    [group] = cli_json("triage", folder)["groups"]
    [pattern] = group["patterns"]
    assert pattern["dimension"] == "kv_len"
    assert "had sequence length ≥ 32" in pattern["sentence"]


@pytest.mark.parametrize("suffix", ["md", "html"])
def test_the_reports(folder, tmp_path, suffix):
    text = report(folder, tmp_path / f"report.{suffix}").read_text()
    text = html.unescape(re.sub(r"(?s)<style>.*</style>|<[^>]*>", " ", text))
    assert "1 of 2 samples hit" in text
    assert servers_words(text, folder) == []


def test_a_line_of_source_is_one_piece_of_code(folder, tmp_path):
    text = report(folder, tmp_path / "report.md").read_text()
    assert ": `return torch.where(x.abs() > 1e6, math.nan, x)`" in text


def test_replay_and_minimize(tmp_path):
    model = nn.Linear(4, 4).half()
    model.weight.data.fill_(9)
    with nanprobe.attach(model, directory=tmp_path, level="deep"):
        model(torch.full((3, 4), 6e4).half())
    for command in (["replay"], ["minimize", "-o", tmp_path / "small.safetensors"]):
        result = run_cli(*command, tmp_path)
        assert (result.exit_code, servers_words(result.stdout, tmp_path)) == (0, [])


def test_the_json_keys_stay(folder):
    incident = cli_json("show", folder)
    assert incident.keys() == cli_json("show", GOLDEN).keys()
    assert incident["summary"].endswith("at sequence length 40.")
    assert incident["batch"]["requests"][1]["kv_len"] == 40


def test_the_log_reads_as_sentences_where_a_modules_name_is_a_number(tmp_path, caplog):
    with nanprobe.attach(model := nn.Sequential(Spoil()), tmp_path, level="deep"):
        model(torch.tensor([1e9]))
    assert "Module 0 (Spoil) produced NaN" in caplog.text
    assert "math.nan, x). Incident in" in caplog.text
