"""Zips, timelines and special files that are damaged or hostile."""

import json
import os
import shutil
import zipfile

import h5py
import numpy as np
import pytest

from tests.cli.test_bad_input import refusal
from tests.helpers import GOLDEN, cli_json, run_cli, run_python
from tests.reports.incidents import SAMPLER_BUNDLE, members, zipped

CONTENTS = members(SAMPLER_BUNDLE)
RECORD, SNAPSHOT, ANALYSIS = (
    next(name for name in CONTENTS if name.endswith(end))
    for end in ("incident.json", "safetensors", "analysis.json")
)
NEWER = '{"format_version": 2}'


def lying_zip(path, name, **lies):
    """The directory at the zip's end says these things of one member."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for each, data in CONTENTS.items():
            file.writestr(each, data)
        for key, value in lies.items():
            setattr(file.getinfo(name), key, value)
    return path


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"../evil": "x"}, "names a path outside itself"),
        ({"a\\..\\..\\evil": "x"}, "names a path outside itself"),
        ({"/etc/evil": "x"}, "names a path outside itself"),
        ({"C:/evil": "x"}, "names a path outside itself"),
        ({f"./{RECORD}": "{}"}, "twice"),
        ({SNAPSHOT: None}, "snapshot.safetensors is missing from its bundle"),
        ({RECORD: None}, "incident.json is missing from its bundle"),
        ({"nanprobe-bundle.json": NEWER}, "Upgrade nanprobe"),
        ({RECORD: NEWER}, "Upgrade nanprobe"),
        ({ANALYSIS: NEWER}, "Upgrade nanprobe"),
        ({ANALYSIS: '{"format_version": 1}'}, "operation is missing"),
        (dict.fromkeys(CONTENTS) | {"beach.jpg": "sand"}, "holds no incident"),
    ],
)
def test_a_zip_with_wrong_members(tmp_path, change, cause):
    contents = {name: data for name, data in CONTENTS.items() if not name.endswith(".h5")}
    del contents["nanprobe-bundle.json"]
    contents["nanprobe-bundle.json"] = json.dumps(
        {"format_version": 1, "origin": "", "files": [RECORD, SNAPSHOT]}
    )
    path = zipped(tmp_path / "b.zip", {k: v for k, v in (contents | change).items() if v})
    assert cause in refusal("report", path, "-o", tmp_path / "out.md")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "lies", "cause"),
    [
        (SNAPSHOT, {"file_size": 3 << 30}, "expands to 3,072 MiB"),
        (RECORD, {"file_size": 100}, "Bad CRC"),
        (RECORD, {"file_size": 100_000}, "cut short"),
        (SNAPSHOT, {"CRC": 0}, "Bad CRC"),
        (RECORD, {"flag_bits": 1}, "encrypted"),
        (RECORD, {"compress_type": zipfile.ZIP_BZIP2}, "other than Deflate"),
        (SNAPSHOT, {"external_attr": 0o120777 << 16}, "or a link"),
    ],
)
def test_a_zip_that_lies(tmp_path, name, lies, cause):
    assert cause in refusal("replay", lying_zip(tmp_path / "b.zip", name, **lies))


@pytest.mark.parametrize(("size", "cause"), [(0, "empty"), (3, "no zip"), (-30, "cut short")])
def test_a_zip_cut_short(tmp_path, size, cause):
    (path := tmp_path / "b.zip").write_bytes(SAMPLER_BUNDLE.read_bytes()[:size])
    assert cause in refusal("show", path)


def test_pipes_and_loops_block_nothing(make_incident):
    root = make_incident("good").parent
    for name in ("pipe", "loop"):
        (make_incident(name) / "incident.json").unlink()
    os.mkfifo(pipe := root / "pipe" / "incident.json")
    os.mkfifo(root / "pipe.zip")
    (loop := root / "loop" / "incident.json").symlink_to(loop)
    (root / "good" / "up").symlink_to(root)
    assert "not a regular file" in refusal("show", pipe)
    assert "not a regular file" in refusal("show", os.devnull)
    assert "symbolic links" in refusal("show", loop)
    assert [each["id"] for each in cli_json("list", root)] == ["good"]
    assert run_cli("list", root).stderr.count("Skipped:") == 3


def linked(file, secret):
    file["steps/step"] = h5py.ExternalLink(str(secret), "data")


def soft(file, secret):
    file["steps/step"] = h5py.SoftLink("/steps/step")


def virtual(file, secret):
    layout = h5py.VirtualLayout((5,), "i8")
    layout[:] = h5py.VirtualSource(str(secret), "data", (5,))
    file.create_virtual_dataset("steps/step", layout)


def external(file, secret):
    file.create_dataset("steps/step", (5,), "i8", external=[(str(secret), 0, 40)])


def compressed(file, _):
    file.create_dataset("steps/step", data=np.zeros(5, int), compression="gzip")


def huge(file, _):
    file.create_dataset("steps/step", (1 << 40,), "i8", chunks=(8,))


def short(file, _):
    file["steps/step"] = [1, 2]


def newer(file, _):
    file.attrs["format_version"] = 2


def foreign(file, _):
    del file.attrs["format_version"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (linked, "external or soft link"),
        (soft, "external or soft link"),
        (virtual, "virtual dataset"),
        (external, "external storage"),
        (compressed, "is compressed"),
        (huge, "claims more bytes than the file has"),
        (short, "disagrees with the rest"),
        (lambda *_: None, "lacks steps/step"),
        (newer, "Upgrade nanprobe"),
        (foreign, "not nanprobe's"),
    ],
)
def test_a_hostile_timeline(make_incident, tmp_path, edit, cause):
    with h5py.File(secret := tmp_path / "secret.h5", "w") as file:
        file["data"] = np.arange(5)
    with h5py.File((folder := make_incident()) / "timeline.h5", "r+") as file:
        del file["steps/step"]
        edit(file, secret)
    assert cause in refusal("report", folder, "-o", tmp_path / "out.html")
    assert not (tmp_path / "out.html").exists()


@pytest.mark.slow
def test_a_timeline_on_which_hdf5_never_returns(make_incident, tmp_path):
    image = bytearray((GOLDEN / "timeline.h5").read_bytes())
    first_string = image.index(b"GCOL") + 16
    image[first_string : first_string + 16] = bytes(16)  # a free block of no size
    ((folder := make_incident()) / "timeline.h5").write_bytes(image)
    assert "cannot be read as a timeline" in refusal("report", folder, "-o", tmp_path / "out.md")


CAPPED = """
import resource
from tests.helpers import run_cli
import nanprobe.reports.report

pages = int(open("/proc/self/statm").read().split()[5])
resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + (200 << 20),) * 2)
for path in sys.argv[2:]:
    result = run_cli("report", path, "-o", sys.argv[1])
    print(result.exit_code, result.stderr, end="")
"""


@pytest.mark.slow
def test_huge_claims_are_refused_under_a_memory_cap(make_incident, tmp_path):
    causes = {zipped(tmp_path / "bomb.zip", {RECORD: b" " * (40 << 20)}): "40 MiB of JSON"}
    for name, cause in {
        "incident.json": "is over 16 MiB",
        "timeline.h5": "is over 256 MiB",
        "snapshot.safetensors": "and should have",
    }.items():
        os.truncate((folder := make_incident(name)) / name, 8 << 30)
        causes[folder] = cause
    header = shutil.copy(GOLDEN / "snapshot.safetensors", tmp_path / "header")
    header.write_bytes((1 << 31).to_bytes(8, "little"))
    os.truncate(header, 3 << 30)
    causes[header] = "header is over 32 MiB"
    (crowded := tmp_path / "crowded.json").write_text("[" + "[]," * 5_000_000 + "0]")
    causes[crowded] = "lists and objects"
    done = run_python(CAPPED, tmp_path / "out.md", *causes, cwd=GOLDEN.parents[2])
    for line, cause in zip(done.stdout.splitlines(), causes.values(), strict=True):
        assert line.startswith("2 Error: ")
        assert cause in line
