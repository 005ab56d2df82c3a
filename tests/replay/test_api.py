"""The Python functions that read incidents."""

import shutil
import time
from dataclasses import asdict
from datetime import datetime, timedelta

import pytest
import torch

import nanprobe
from tests.helpers import GOLDEN, cli_json, run_python
from tests.reports.incidents import BUNDLE, batch_of, small


@pytest.mark.parametrize("path", [GOLDEN, GOLDEN.parent, str(GOLDEN / "snapshot.safetensors")])
def test_it_gives_tensors_with_their_strides(path):
    incident, shown = nanprobe.open_incident(path), cli_json("show", GOLDEN)
    assert isinstance(incident, nanprobe.Incident)
    assert [incident.id, incident.summary, incident.cause, incident.record["origin"]] == [
        shown[key] for key in ("id", "summary", "cause", "origin")
    ]
    values = incident.tensors["v"]
    assert (values.dtype, values.stride()) == (torch.bfloat16, (1024, 256, 1))
    assert incident.operands["v"] == nanprobe.Operand(
        "input", (23, 4, 128), (1024, 256, 1), 0, None
    )
    assert (incident.operation, incident.live_rows, incident.bad_rows) == ("mla_prefill", 23, (22,))
    assert incident.tensors["output"][22].isnan().any()
    assert incident.scalars["causal"] is True


def test_a_record_alone_has_no_tensors(tmp_path):
    incident = nanprobe.open_incident(shutil.copy(GOLDEN / "incident.json", tmp_path))
    assert (incident.cause, incident.operation, incident.tensors) == ("computed", None, {})


@pytest.mark.parametrize(("name", "words"), [(".", "holds no incident"), ("x", "does not exist")])
def test_a_wrong_path_raises_the_public_error(tmp_path, name, words):
    with pytest.raises(nanprobe.NanprobeError, match=words):
        nanprobe.open_incident(tmp_path / name)


def test_importing_the_package_needs_no_torch():
    code = "import nanprobe; print(hasattr(nanprobe, 'other'), 'nanprobe.api' in sys.modules)"
    assert run_python(code, without=["torch"]).stdout == "False False\n"


def test_listing_and_request_ids_need_no_torch_and_no_tensors(tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / "incident")
    (folder / "snapshot.safetensors").write_bytes(b"")
    code = (
        "import nanprobe; [one] = nanprobe.list_incidents(sys.argv[1]);"
        "print(one.cause, sorted(nanprobe.hit_requests(one.path).ids))"
    )
    done = run_python(code, tmp_path, without=["torch", "numpy", "h5py"])
    assert done.stdout == "computed ['3', '3-b35bb32a']\n", done.stderr


def test_a_list_has_the_ranks_merged():
    [listed], shown = nanprobe.list_incidents(BUNDLE), cli_json("show", BUNDLE)
    assert [listed.id, str(listed.path), listed.summary, listed.cause] == [
        shown[key] for key in ("id", "path", "summary", "cause")
    ]
    assert listed.time == listed.last_hit == datetime.fromisoformat(shown["time"])
    assert nanprobe.open_incident(listed.path).id == listed.id
    assert nanprobe.list_incidents(BUNDLE, since=listed.time + timedelta(seconds=1)) == []


def test_the_default_folder_may_not_exist_yet():
    assert nanprobe.list_incidents() == []
    assert nanprobe.hit_requests() == nanprobe.HitRequests(frozenset(), False)


@pytest.mark.parametrize(
    ("engine", "seen", "held", "others"),
    [
        ("vllm", "12-935e4fd3", "12", ["1", "2", "935e4fd3"]),
        ("vllm", "1_12-935e4fd3", "12", ["1"]),
        ("vllm", "7_3-935e4fd3", "7_3", ["7"]),
        ("vllm", "job-1-935e4fd3", "job-1", ["job"]),
        ("vllm", "cmpl-9f3a-0-935e4fd3", "cmpl-9f3a", ["cmpl"]),
        ("vllm", "embd-9f3a-12-935e4fd3", "embd-9f3a", ["embd-9f3a-1"]),
        ("vllm", "score-9f3a-prompt-1-chunk-2-935e4fd3", "score-9f3a", []),
        ("vllm", "resp_9f3a_1-935e4fd3", "resp_9f3a", ["resp"]),
        ("sglang", "job-935e4fd3", "job-935e4fd3", ["job"]),
    ],
)
def test_a_request_is_known_by_the_id_that_its_caller_holds(tmp_path, engine, seen, held, others):
    small(tmp_path, batch=batch_of(seen), environment={"engine": engine})
    ids = nanprobe.hit_requests(tmp_path).ids
    assert {seen, held} <= ids
    assert ids.isdisjoint(others)


def hit_in_forwards(folder, *forwards):
    """Spoils these samples of 12 in each forward. Gives the time before each."""
    model, times = torch.nn.Sequential(torch.nn.Linear(2, 2)), []
    with nanprobe.attach(model, folder) as tracer, torch.no_grad():
        for samples in forwards:
            time.sleep(0.002)
            times.append(datetime.now())
            model(torch.ones(12, 2).index_fill(0, torch.tensor(samples), torch.nan))
            assert len(tracer.incidents) == 1
    return times


def test_repeats_count_and_since_leaves_out_earlier_hits(tmp_path):
    times = hit_in_forwards(tmp_path, range(9), [9], [10, 11])
    everyone = nanprobe.HitRequests(frozenset(map(str, range(12))), True)
    assert nanprobe.hit_requests(tmp_path) == everyone
    assert nanprobe.hit_requests(tmp_path, since=times[1]).ids == {"9", "10", "11"}
    assert len(nanprobe.list_incidents(tmp_path, since=times[2])) == 1


@pytest.mark.parametrize("repeats", [[range(1, 10)], [[1], *[[2]] * 40]], ids=["wide", "many"])
def test_it_says_when_the_record_lost_some(tmp_path, repeats):
    times = hit_in_forwards(tmp_path, [0], *repeats, [11])
    hit = nanprobe.hit_requests(tmp_path)
    assert not {str(each) for samples in repeats for each in samples} <= hit.ids
    assert not hit.is_complete
    last = nanprobe.hit_requests(tmp_path, since=times[-1])
    assert last == nanprobe.HitRequests(frozenset({"11"}), True)


def test_a_damaged_incident_makes_the_list_incomplete(tmp_path, caplog):
    small(tmp_path / "whole")
    (small(tmp_path / "damaged") / "incident.json").write_text("{")
    hit = nanprobe.hit_requests(tmp_path)
    assert ("3" in hit.ids, hit.is_complete, "damaged" in caplog.text) == (True, False, True)


def test_a_capture_hit_nobody(tmp_path):
    assert not nanprobe.hit_requests(small(tmp_path, cause="manual")).ids


def test_a_replay_is_the_commands(tmp_path):
    result, printed = nanprobe.replay_incident(GOLDEN), cli_json("replay", GOLDEN)
    assert result.reference == "finite"
    assert asdict(result).items() <= printed.items()
    assert nanprobe.replay_incident(small(tmp_path)).reference == "unavailable"
