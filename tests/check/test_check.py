import json

import pytest

from tests.check import samples
from tests.check.samples import BANGS, ID, chat, checked
from tests.helpers import cli_json, run_cli

SIGNS = {"exclamation_run": samples.RUNS, **samples.OTHER_SIGNS}


@pytest.mark.parametrize(("name", "case"), [(name, case) for name in SIGNS for case in SIGNS[name]])
def test_a_sure_sign(name, case):
    result = checked(SIGNS[name][case])
    assert result.numerical == "yes"
    assert [(each.name, each.count) for each in result.symptoms] == [(name, 1)]


@pytest.mark.parametrize("case", samples.POSSIBLE)
def test_a_possible_sign(case):
    assert checked(samples.POSSIBLE[case]).numerical == "possible"


@pytest.mark.parametrize("case", samples.SOUND)
def test_no_false_alarm(case):
    result = checked(samples.SOUND[case])
    assert (result.numerical, result.symptoms, result.has_stray_think_tag) == ("no", [], False)


@pytest.mark.parametrize(
    ("case", "reply_id"),
    [
        *((case, ID) for case in ("batch", "two streams", "anthropic stream", "docker log")),
        *((case, ID) for case in ("client repr", "cut in a string", "streamed log", "array")),
        *((case, "resp_82c12bcfb6a86359") for case in ("responses", "responses stream")),
        *((case, "5c1f") for case in ("sglang", "sglang log")),
    ],
)
def test_the_symptom_names_its_reply_and_no_other(case, reply_id):
    assert checked(samples.RUNS[case]).symptoms[0].replies == [reply_id]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(chat("The user wants a sum.</think>Four.", "stop")),
        samples.sse(*map(samples.chunk, ("A sum.</", "think", ">Four."))),
        "A sum.\n</think>\nFour.",
    ],
)
def test_a_stray_think_tag_is_no_fault_and_says_where_to_look(text, tmp_path):
    (path := tmp_path / "reply").write_text(text)
    result = cli_json("check", path)
    assert (result["numerical"], result["symptoms"]) == ("no", [])
    assert "--reasoning-parser" in result["advice"][0]
    assert "chat template" in run_cli("check", path).stdout


def test_the_output_quotes_no_text_and_keeps_ids_inert(tmp_path):
    reply = chat(f"My password is hunter2{BANGS}", reply_id="\x1b]0;x\x07[red]\u202eid")
    (path := tmp_path / "reply").write_text(json.dumps(reply))
    shown = run_cli("check", path).stdout
    assert shown.startswith("yes")
    assert r"\x1b]0;x\x07[red]\u202eid" in shown
    assert "hunter2" not in shown + json.dumps(cli_json("check", path))
