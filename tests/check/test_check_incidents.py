"""From a reply's id to its incident."""

import json
import logging
import re
from dataclasses import replace
from email.utils import formatdate

import pytest
import torch

import nanprobe
from tests.check import samples
from tests.check.samples import BANGS, ID, JSON_ERROR, chat, completion, offline, pooled
from tests.helpers import cli_json, run_cli
from tests.triage.fleets import EPOCH, HOUR, MOE, Process, server, write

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


def offered(result):
    return re.findall(r"incident ([a-z]-\d+)", " ".join(result["advice"]))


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
        *(
            (
                pooled(f"{kind}-{HEX}", score=None),
                [f"{kind}-{HEX}-0-a15e3a99", f"{kind}-{HEX}-prompt-1-chunk-2-a15e3a99"],
                [f"cmpl-{HEX}-0-a15e3a99", f"{kind}-{HEX[::-1]}-0-a15e3a99"],
            )
            for kind in ("embd", "score", "classify", "pooling")
        ),
        (
            pooled("embd-job", embedding="AADAfw=="),
            ["embd-job-3-a15e3a99"],
            ["embd-job-3-0-a15e3a99"],
        ),
        (f"{ID}\n", [f"{ID}-99b2333c"], [f"{ID}0-99b2333c"]),
        (f"{ID}-99b2333c", [f"{ID}-99b2333c"], [f"{ID}-00000000"]),
        (HEX, [f"embd-{HEX}-0-a15e3a99"], [f"embd-0{HEX}-0-a15e3a99"]),
        ("job\n", ["chatcmpl-job-a60925d1"], ["chatcmpl-job-1-a60925d1"]),
        (f"Ticket 7: was it {ID}?", [f"{ID}-99b2333c"], ["7-99b2333c", "cmpl-Ticket-0-a60925d1"]),
        (f"{samples.LOG}Added request cmpl-{HEX}-1.", [f"cmpl-{HEX}-1-a15e3a99"], []),
        (
            offline(3, 300, "!!!!"),
            ["3-a15e3a99", "1_3-a15e3a99"],
            ["13-a15e3a99", "cmpl-3-0-a1b2c3d4"],
        ),
        (offline(0, 300, "!!!!"), ["0-a15e3a99"], ["0_1-a15e3a99"]),
        (offline(ID, 9, "Fine"), [f"{ID}-99b2333c"], []),
        (
            "EmbeddingRequestOutput(request_id='3', outputs=EmbeddingOutput(hidden_size=8), "
            f"prompt_token_ids={[5] * 300})",
            ["3-a15e3a99"],
            [],
        ),
        ("3\n", ["3-a15e3a99"], ["13-a15e3a99"]),
        (offline("'7_3'", 300, "!!!!"), ["7_3-a15e3a99"], ["7-a15e3a99", "3-a15e3a99"]),
    ],
    ids=lambda _: "",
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


@pytest.mark.parametrize(
    "text",
    [
        chat(f"You asked about {ID}.", "stop", reply_id="other"),
        {"messages": [{"role": "user", "content": f"What is {ID}?"}]},
        samples.response("Fine.") | {"previous_response_id": ID},
        {"id": 3, "model": "3", "text": BANGS},
        "Count to 3\n3\n",
        {"id": "3", "question": "Where?", "prediction": "Paris"},
        {"request_id": "3", "status": "ok"},
        {"id": "3", "object": "embedding", "embedding": [0.1, 0.2]},
        offline(3, 300, ""),
        offline(3, 300, "Fine"),
        offline(3, 301, "!!!!"),
        offline(3, 295, "!!!!"),
        chat(BANGS, reply_id="chatcmpl-job") | {"created": EPOCH + HOUR},
        samples.error(JSON_ERROR),
        BANGS,
    ],
    ids=range(15),
)
def test_no_unrelated_incident_is_offered(check, text):
    result = check(text, f"{ID}-99b2333c", "3-a15e3a99", "chatcmpl-job-a60925d1")
    assert (result["incidents"], offered(result)) == ([], [])


def test_a_reused_id_finds_the_use_at_the_replys_time(check):
    later = Process("b", started=EPOCH + 2 * HOUR)
    later.hit(0, request="cmpl-job-0-00000000")
    reply = completion(BANGS, reply_id="cmpl-job") | {"created": later.started}
    result = check(reply, "cmpl-job-0-a60925d1", processes=[later])
    assert matched(result) == ["cmpl-job-0-00000000"]


def test_an_offline_reply_finds_its_own_run_by_its_length(check):
    runs = [Process(name) for name in "bcd"]
    for run, lengths in zip(runs, ([64, 100, 103], [100, 140], [20]), strict=True):
        for age, length in enumerate(lengths):
            run.hit(age, kv_len=length, request=f"0-{run.name * 8}")
    assert matched(check(offline(0, 100, "!!!!"), processes=runs)) == ["0-bbbbbbbb"]


def dated_error(time):
    return f"HTTP/1.1 400\ndate: {formatdate(time, usegmt=True)}\n\n{samples.error(JSON_ERROR)}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (dated_error(EPOCH + HOUR + 5), ["b-0"]),
        (dated_error(EPOCH + 2 * HOUR), ["b-0"]),
        (dated_error(EPOCH + HOUR + 300), []),
        (dated_error(EPOCH + HOUR - 300), []),
        (chat(BANGS, reply_id=None) | {"created": EPOCH + HOUR - 5}, ["b-0"]),
        (chat(BANGS, reply_id="a-proxys-id") | {"created": EPOCH + 3 * HOUR}, ["c-0"]),
        (chat(BANGS, reply_id=None, tokens=4000) | {"created": EPOCH + HOUR - 300}, ["b-0"]),
        (chat("Fine.", "stop", reply_id=None) | {"created": EPOCH + HOUR}, []),
        (chat(BANGS) | {"created": EPOCH + HOUR}, []),
        (chat(BANGS, reply_id=None) | {"created": 10**400}, []),
    ],
    ids=[
        *("date", "at a repeat", "too late", "too early", "created", "foreign id", "long reply"),
        *("sound", "the server's id was not hit", "no real time"),
    ],
)
def test_with_no_id_to_match_the_time_decides(check, text, expected):
    then, latest = Process("b"), Process("c")
    then.hit(HOUR)
    then.hit(2 * HOUR)
    latest.hit(3 * HOUR)
    result = check(text, "first", processes=[then, latest])
    assert (result["incidents"], offered(result)) == ([], expected)


def test_the_nearest_in_time_is_offered_first(check):
    processes = [Process(name) for name in "bcdefgh"]
    for age, process in enumerate(processes):
        process.hit(HOUR + 5 * age)
    assert offered(check(dated_error(EPOCH + HOUR + 30), processes=processes))[:2] == ["h-0", "g-0"]


@pytest.mark.parametrize(("engine", "expected"), [("vllm", []), ("sglang", ["b-0"])])
def test_only_sglang_dates_a_reply_after_its_fault(tmp_path, engine, expected):
    (process := Process("b")).hit(HOUR)
    [record] = write([process], tmp_path / "incidents").rglob("incident.json")
    content = json.loads(record.read_text())
    content["environment"]["engine"] = engine
    record.write_text(json.dumps(content))
    reply = chat(BANGS, reply_id=None, tokens=4000) | {"created": EPOCH + HOUR + 300}
    (tmp_path / "reply").write_text(json.dumps(reply))
    assert offered(cli_json("check", tmp_path / "reply", "--incidents", record.parent)) == expected


@pytest.mark.parametrize("more", [{"cause": "manual"}, {"origin": replace(MOE, model="draft")}])
def test_what_spoils_no_reply_is_not_offered_by_time(check, more):
    assert offered(check(dated_error(EPOCH), "first", **more)) == []


@pytest.mark.parametrize(("hours", "expected"), [(4.5, ["b-0"]), (20, [])])
def test_the_time_finds_a_repeat_whose_id_is_forgotten(check, hours, expected):
    storm = Process("b")
    for hour in range(40):
        storm.hit(hour * HOUR)
    reply = chat(BANGS) | {"created": EPOCH + hours * HOUR}
    assert offered(check(reply, processes=[storm])) == expected


@pytest.mark.slow
def test_nanprobes_own_log_line_leads_to_the_default_folder(tmp_path, caplog):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with caplog.at_level(logging.INFO), torch.no_grad(), nanprobe.attach(model) as tracer:
        model(torch.full((1, 2), torch.nan))
    (tmp_path / "log").write_text(caplog.text)
    shown = run_cli("check", tmp_path / "log").stdout
    assert shown.startswith("yes")
    assert f"Next: nanprobe show {tracer.incidents[0]}" in shown
