"""The audit and the early warnings: trouble in which every value is finite."""

import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from nanprobe.incident.timeline import read_timeline
from nanprobe.reference.agreement import measure
from nanprobe.tracer.healthy import audit
from nanprobe.tracer.healthy.audit import AuditSchedule
from tests.helpers import affected, blame, cli_json, evidence, run_cli
from tests.tracer.models import Served

EAGER = {"audit": "on", "audit_interval": 0, "audit_cpu_share": 1}
audited = pytest.mark.parametrize("served", [EAGER], indirect=True)


def serve(served, steps):
    for _ in range(steps):
        served.step()
        served.tracer.flush(60)


def figures(served, copies):
    """From the first heartbeat that has them all."""
    return served.worker(lambda w: w["audit"]["audits"] + w["audit"]["skipped"] >= copies)["audit"]


def test_the_audit_is_off_unless_asked_for(served):
    served.spoil[1] = torch.neg
    serve(served, 8)
    assert (served.incidents(), served.worker()["audit"]) == ([], None)


@audited
def test_agreement_keeps_only_the_error(served):
    serve(served, 10)
    audit = figures(served, copies=9)
    assert (audit["audits"], audit["sites"]) == (9, 3)  # the first step shows which sites run
    assert audit["worst_error"] < 1e-5 < audit["worst_tolerance"]
    assert served.incidents() == []
    assert "rank 0: 9 calls at 3 sites" in run_cli("status", served.folder).stdout


@audited
def test_a_wrong_row_is_a_mismatch_at_its_site_and_not_at_the_next(served):
    served.spoil[1] = lambda output: output * torch.tensor([[1], [1], [1.5], [1]])
    serve(served, 10)
    [incident] = served.incidents()
    assert (blame(incident), affected(incident)) == (("linear", 1, "mismatch"), ["2"])
    assert "relative error reaches 0.5 (output, row 2)" in evidence(incident)
    assert incident["repeats"]["count"] == 2
    assert cli_json("replay", incident["path"])["reference"] == "finite"
    audit = figures(served, copies=9)
    assert (audit["worst_site"], round(audit["worst_error"], 3)) == ("layers.1", 0.5)


@audited
def test_a_hit_outranks_the_audit_in_the_same_step(served):
    serve(served, 1)
    # As in a server or compiled code, the hit is a probe's, which needs the arena.
    [site] = [each for each in served.tracer.sites if each.name == "layers.2"]
    bad = {"output": served.healthy * torch.nan, "input": served.inputs}
    served.spoil[2] = lambda output: site.probe(bad) or output
    served.step()  # layer 0 is audited first
    del served.spoil[2]
    [incident] = served.incidents()
    assert (blame(incident), incident["snapshot"]["state"]) == (
        ("linear", 2, "computed"),
        "complete",
    )
    serve(served, 3)
    audit = figures(served, copies=4)
    assert (audit["audits"], audit["skipped"]) == (3, 1)


def test_the_audit_takes_one_core_and_leaves_the_others_settings_alone(tmp_path, monkeypatch):
    for key, value in EAGER.items():
        monkeypatch.setenv(f"NANPROBE_{key.upper()}", str(value))
    seen, before = {}, torch.get_num_threads()

    def note(*arguments):
        seen[threading.current_thread().name] = torch.get_num_threads()
        return arguments and measure(*arguments)

    monkeypatch.setattr(audit, "measure", note)
    torch.set_num_threads(2)
    try:
        with Served(tmp_path) as served:
            serve(served, 2)
            later = threading.Thread(target=note, name="later")
            later.start()
            later.join()
            note()
    finally:
        torch.set_num_threads(before)
    assert seen == {"nanprobe-audit": 1, "later": 2, threading.current_thread().name: 2}


class Clock:
    def __init__(self, monkeypatch, *arguments):
        self.now = 0.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        self.rotation = AuditSchedule(*arguments)

    def serve(self, seconds, ran, cpu_seconds=0.0):
        """Ten steps a second. Returns each audit's time and site."""
        audits = []
        for step in range(10 * seconds):
            self.now, orders = step / 10, np.array(ran(step))
            taker = min((at for at in self.rotation.wanted() if orders[at]), default=None)
            self.rotation.after_step(orders)
            if taker is not None:
                self.rotation.took(taker)
                self.rotation.rest(cpu_seconds)
                audits.append((self.now, taker))
        return audits


def test_audits_keep_to_the_interval_and_reach_sites_that_seldom_run(monkeypatch):
    # Site 0 never runs, and site 3 in one step of 23.
    audits = Clock(monkeypatch, range(4), 10, 0.02).serve(300, lambda n: [0, 1, 2, n % 23 == 7])
    assert 28 <= len(audits) <= 30
    counts = np.bincount([site for _, site in audits]).tolist()
    assert counts[0] == 0
    assert min(counts[1:]) >= 8


def test_costly_audits_come_less_often(monkeypatch):
    audits = Clock(monkeypatch, range(2), 1, 0.02).serve(300, lambda _: [1, 2], cpu_seconds=0.5)
    assert 0.015 < len(audits) * 0.5 / 300 < 0.023


def warnings_after(served):
    served.fail()
    [incident] = served.incidents()
    events = read_timeline(Path(incident["path"]) / "timeline.h5").events
    return list(zip(events["step"].tolist(), events["name"].tolist(), strict=True))[1:]


def test_healthy_peaks_raise_no_warning(served, caplog):
    for step in range(100):
        served.inputs = torch.randn(4, 64) * (1 + step % 7)
        served.step()
    assert warnings_after(served) == []
    assert "early warning" not in caplog.text


def test_zeros_and_a_jump_are_warned_of_once(served, caplog):
    served.spoil[2] = lambda output: output * 0.001  # too early to call the next one a jump
    served.step()
    served.spoil.clear()
    serve(served, 70)
    for factor in (0, 0, 1000, 1, 0):
        served.spoil[2] = lambda output, factor=factor: output * factor
        served.step()
    served.spoil.clear()
    assert warnings_after(served) == [(72, "all_zeros"), (74, "peak_jump")]
    assert caplog.text.count("early warning in forward 72: layers.2 put out nothing but zeros") == 1
    assert caplog.text.count("early warning") == 2
    counts = served.worker(lambda worker: worker["incidents"])["warnings"]
    assert counts == {"all_zeros": 1, "peak_jump": 1, "near_float16_limit": 0}


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float16, 1), (torch.bfloat16, 0)])
def test_only_float16_is_near_its_limit_at_40000(tmp_path, dtype, expected):
    with Served(tmp_path, dtype=dtype) as served:
        served.spoil[2] = lambda output: output.index_fill(1, torch.tensor([0]), 40_000)
        served.step()
        served.spoil.clear()
        assert warnings_after(served) == [(1, "near_float16_limit")] * expected
