"""`nanprobe.open_incident`."""

import shutil

import pytest
import torch

import nanprobe
from tests.helpers import GOLDEN, cli_json, run_python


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
