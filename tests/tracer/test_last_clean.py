"""Only a site whose output was scanned can be the last clean one."""

import math

import pytest
import torch

from tests.helpers import blame, evidence
from tests.tracer.late_device import ROWS, WIDTH

FINITE, BAD = torch.ones(ROWS, WIDTH), torch.full((ROWS, WIDTH), math.nan)
PACKED = torch.zeros(ROWS, WIDTH, dtype=torch.uint8)


def incident_after(late, first, second):
    """The third site gets a bad input."""
    calls = [first, second, {"output": BAD.clone(), "input": BAD}]
    late.forward = lambda *_: [
        site.probe(each) for site, each in zip(late.sites, calls, strict=True)
    ]
    late.step(["a"])
    [incident] = late.incidents()
    assert blame(incident) == ("module", 2, "bad_input")
    return incident


def test_a_site_that_scanned_only_its_input_is_named_as_a_suspect(late):
    late.sites[1].scans_output = False
    incident = incident_after(late, {"output": FINITE}, {"output": PACKED, "input": FINITE})
    assert incident["last_clean_site"] == "layers.0"
    assert "The output of layers.1 was not scanned" in evidence(incident)


def test_with_no_scanned_output_before_it_no_site_is_clean(late):
    late.sites[0].scans_output = late.sites[1].scans_output = False
    incident = incident_after(late, {"input": FINITE}, {"input": FINITE})
    assert incident["last_clean_site"] is None
    assert "The output of layers.1 and 1 more was not scanned" in evidence(incident)
    assert "No watched site ran" not in evidence(incident)


@pytest.mark.parametrize(("second", "clean"), [({}, "layers.0"), ({"output": FINITE}, "layers.1")])
def test_a_site_that_ran_and_scanned_nothing_is_passed_over(late, second, clean):
    assert incident_after(late, {"output": FINITE}, second)["last_clean_site"] == clean
