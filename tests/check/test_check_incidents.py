"""From a reply's id to its incident."""

import json
import logging
from dataclasses import replace

import pytest
import torch

import nanprobe
from tests.check import samples
from tests.check.samples import BANGS, ID, JSON_ERROR, chat, completion
from tests.helpers import cli_json, run_cli
from tests.triage.fleets import MOE, Process, server, write

HEX = "b9c07b6b3d6682d1"


@pytest.fixture
def check(tmp_path):
    def run(text, *requests, processes=(), **more):
        """The first request makes an incident, and the others are its repeats."""
        process = Process("a")
        for age, request in enumerate(requests):
            process.hit(age, request=request, **more)
        folder = write([process, *processes], tmp_path / "incidents")
        (tmp_path / "reply").write_text(text if isinstance(text, str) else json.dumps(text))
        return cli_json("check", tmp_path / "reply", "--incidents", folder)

    return run


def matched(result):
    return [request["id"] for each in result["incidents"] for request in each["requests"]]


@pytest.mark.parametrize(
    ("reply", "own", "others"),
    [
        (chat(BANGS), [f"{ID}-99b2333c"], [f"{ID}0-99b2333c", f"{ID[:-1]}-99b2333c"]),
        (chat(BANGS), [ID, f"1_{ID}-99b2333c", f"{ID}_0-99b2333c"], [f"x{ID}-99b2333c"]),
        (chat(BANGS), [f"{ID}-{HEX}-beam-2-99b2333c"], []),
        (
            completion("Fine", "Fine", BANGS, BANGS),
            [f"0_cmpl-{HEX}-1-a15e3a99", f"1_cmpl-{HEX}-1-a15e3a99"],
            [f"chatcmpl-{HEX}-a15e3a99"],
        ),
        (completion(BANGS), [f"cmpl-{HEX}-a15e3a99", f"cmpl-{HEX}-0"], []),
        (samples.response(BANGS), ["resp_82c12bcfb6a86359_2-806898cb"], []),
        (samples.anthropic_stream("!!!!"), [f"{ID}-86cd648c"], []),
        (
            completion(BANGS, reply_id="cmpl-job"),
            ["cmpl-job-0-a60925d1"],
            ["cmpl-job-1-0-a60925d1", "cmpl-jobs-0-a60925d1"],
        ),
        (
            completion(BANGS, reply_id="cmpl-job-1"),
            ["cmpl-job-1-0-a60925d1"],
            ["cmpl-job-1-a60925d1", "cmpl-job-10-0-a60925d1"],
        ),
        (
            chat(BANGS, reply_id="chatcmpl-job"),
            ["chatcmpl-job-a60925d1"],
            ["chatcmpl-job-1-a60925d1", "chatcmpl-job_1-a60925d1"],
        ),
        (chat(BANGS, reply_id="chatcmpl-job_1"), ["chatcmpl-job_1-a60925d1"], []),
        (
            f"HTTP/1.1 400 Bad Request\nx-request-id: mine\n\n{samples.error(JSON_ERROR)}",
            ["cmpl-mine-0-a60925d1"],
            ["cmpl-mine-too-0-a60925d1"],
        ),
        (samples.OTHER_SIGNS["nan_logged"]["raised"], [f"{ID}-99b2333c"], [f"{ID}-00000000"]),
    ],
    ids=range(13),
)
def test_a_reply_finds_its_own_requests_and_no_others(check, reply, own, others):
    assert matched(check(reply, *others, *own)) == own


def test_a_bystander_has_no_incident(check):
    result = check(chat("Fine.", "stop", reply_id="other-0"), f"{ID}-99b2333c")
    assert (result["numerical"], result["incidents"]) == ("no", [])


@pytest.mark.parametrize(
    ("reply_id", "more", "expected"),
    [
        (ID, {}, "yes"),
        ("chatcmpl-reused", {}, "possible"),
        (ID, {"origin": replace(MOE, model="draft")}, "no"),
        (ID, {"cause": "manual"}, "no"),
    ],
)
def test_an_incident_decides_for_a_reply_that_looks_sound(check, reply_id, more, expected):
    result = check(chat("!", reply_id=reply_id), f"{reply_id}-99b2333c", **more)
    assert result["numerical"] == expected


def test_it_names_the_origin_and_not_a_victim(check):
    victim, origin = server("s", 2)
    origin.hit(9, origin=MOE, request=ID)
    victim.hit(9, origin=replace(MOE, site="later", order=99), request=ID, cause="bad_input")
    result = check(chat(BANGS), processes=[victim, origin])
    assert [each["id"] for each in result["incidents"]] == ["sr1-0"]


def test_an_error_has_no_id_so_the_latest_incident_is_only_suggested(check):
    result = check(samples.error(JSON_ERROR), ID)
    assert (result["numerical"], result["incidents"]) == ("yes", [])
    assert "nanprobe list" in result["advice"][0]
    assert "a-0" in result["advice"][1]


@pytest.mark.slow
def test_nanprobes_own_log_line_leads_to_the_default_folder(tmp_path, caplog):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with caplog.at_level(logging.INFO), torch.no_grad(), nanprobe.attach(model) as tracer:
        model(torch.full((1, 2), torch.nan))
    (tmp_path / "log").write_text(caplog.text)
    shown = run_cli("check", tmp_path / "log").stdout
    assert shown.startswith("yes")
    assert f"Next: nanprobe show {tracer.incidents[0]}" in shown
