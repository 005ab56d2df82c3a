"""The report as a GitHub issue, read by a real Markdown parser."""

import re
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from nanprobe.incident import Cause
from nanprobe.incident.record import Link, Unwatched
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.operations.summary import WORDINGS
from nanprobe.reports.markdown import GITHUB_LIMIT, render_markdown
from nanprobe.reports.report import Rank, Report
from nanprobe.text import printable
from tests.helpers import GOLDEN
from tests.reports.incidents import RECORD, batch_of, report, small, write

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PARTS = ["@octocat", "#12", "GH-7", "[a](b)", "![", "<b>", "&lt;", "`", "```", "|", "\\", "**", "_"]
PARTS += [":smile:", "www.a.org", "$x$", "~~", "\n", "\n\n# ", "\u202e", " ", "(", ")", "1.", "-"]
NASTY = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=6).map("".join)


def rendered(**changes):
    return render_markdown(Report([Rank("origin", replace(RECORD, **changes), None)], None))


def test_it_has_all_that_a_maintainer_asks_for(tmp_path):
    text = report(GOLDEN, tmp_path / "issue.md").read_text()
    assert text.startswith(
        "# NaN or Inf in FA4 prefill attention, DeepseekV3ForCausalLM at KV length 20\n"
    )
    sections = dict(each.split("\n", 1) for each in text.split("\n## ")[1:])
    expected = {
        "Finding": "- output has 128 NaN in row 22, head 0.",
        "Replay": "The reference is finite on the same operands",
        "Environment": "| `vllm` | `0.35.0` |",
        "Batch": "| 1 | `3-b35bb32a` | prefill | 20 | 20 | yes |",
        "Operands": "| `v` | input | `bfloat16` | `[23, 4, 128]` | `[1024, 256, 1]` |",
        "How to reproduce": "NANPROBE=1 vllm serve MODEL --dtype bfloat16 "
        "--attention-config.mla_prefill_backend FLASH_ATTN "
        "--attention-config.flash_attn_version 4\n",
        "Not watched": "No site of this level was left out.",
    }
    for name, line in expected.items():
        assert line in sections[name]


def test_it_offers_no_command_that_would_refuse_the_kernel(tmp_path):
    record = replace(RECORD, origin=replace(RECORD.origin, backend="A_MODELS_OWN"))
    snapshot = read_snapshot(GOLDEN / "snapshot.safetensors")
    text = report(write(tmp_path / "in", record, snapshot), tmp_path / "own.md").read_text()
    assert ("nanprobe replay bundle.zip" in text, "--script" in text) == (True, False)
    assert "--script" in report(GOLDEN, tmp_path / "known.md").read_text()


def test_an_audits_finding_is_not_called_a_nan():
    text = rendered(cause="mismatch")
    assert text.startswith("# Wrong values from FA4 prefill attention")
    assert "NANPROBE_AUDIT=1 vllm serve" in text


def test_every_cause_is_explained():
    assert {cause for cause, words in WORDINGS.items() if words.meaning} == set(Cause)


def test_a_record_alone_makes_a_report(tmp_path):
    gaps = [Unwatched(f"layers.{n}", "its probe did not run") for n in range(61)]
    text = report(small(tmp_path / "in", unwatched=gaps), tmp_path / "out.md").read_text()
    assert "No replay was run, because there is no snapshot." in text
    assert "`layers.2` and 58 more: its probe did not run." in text
    assert "nanprobe replay" not in text


@pytest.mark.parametrize("word", ["a", "`", "|\u202e", "\U0001f600", "@a b "])
def test_it_fits_an_issue_whatever_the_record_holds(word):
    long = [f"{n}{word * 3000}" for n in range(80)]
    text = rendered(
        batch=batch_of(*long),
        evidence=long,
        origin=replace(RECORD.origin, site=long[0], backend=long[0]),
        unwatched=[Unwatched(each, each) for each in long],
        links=[Link(each, each) for each in long],
        environment=dict(zip(long, long, strict=True)),
    )
    assert len(text.encode()) <= GITHUB_LIMIT
    assert "more requests are not listed" in text
    assert text.endswith("</sub>\n")


def test_requests_that_were_hit_are_never_crowded_out():
    batch = batch_of(*map(str, range(1000)))
    requests = [replace(each, affected=each.id == "987") for each in batch.requests]
    assert "| 987 | `987` |" in rendered(batch=replace(batch, requests=requests))


@pytest.mark.slow
@given(NASTY)
@example("a\\|b` @octocat")
@example("1. www.a.org")
def test_users_text_stays_text(nasty):
    def parsed(text):
        changes = {"batch": batch_of(text), "environment": {"model": f"m{text}", text: text}}
        origin = replace(RECORD.origin, backend=text)
        return PARSER.parse(rendered(origin=origin, evidence=[f"{text} x"], **changes))

    tokens = parsed(nasty)
    assert [each.type for each in tokens] == [each.type for each in parsed("plain")]
    inline = [child for each in tokens[:-3] for child in each.children or []]
    assert {each.type for each in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    # GitHub adds mentions, references, emoji, links and mathematics outside code.
    prose = " ".join(each.content for each in inline if each.type == "text")
    assert not re.search(r"[@#$*<&\u202e]|GH-\d|:\w+:|www\.\w", prose)
    if (shown := printable(nasty).replace("\\|", "\\x5c|")).strip():
        assert shown in [each.content for each in inline if each.type == "code_inline"]
