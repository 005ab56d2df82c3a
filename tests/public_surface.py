"""Prints all that a program may rely on, one fact on each line.

It uses nanprobe only as such a program would, so it runs on every release. After a release,
`python tests/public_surface.py > tests/public_surface.txt` pins what that release added.
"""

import dataclasses
import inspect
import json
import os
import re
import sys
import tempfile
import threading
import time
import zipfile
from importlib import metadata
from pathlib import Path

import h5py
import torch
from click.testing import CliRunner
from prometheus_client import REGISTRY
from safetensors import safe_open

import nanprobe

GOLDEN = Path(__file__).parent / "golden" / "v1"
# The keys below these are data, such as a layer's number, and not names.
OPEN_ENDED = re.compile(r"(exposure|counts\.\w+|versions|tensors|context_chunks\[\])$")
REPLY = {"id": "0", "choices": [{"text": "!" * 40, "finish_reason": "length"}]}


def entry_point(group):
    [found] = metadata.entry_points(group=group, name="nanprobe")
    return found


def run(*arguments, **options):
    main = entry_point("console_scripts").load()
    return CliRunner().invoke(main, [str(each) for each in arguments], **options)


def keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict) and not OPEN_ENDED.search(path):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")


def json_keys(command, *arguments, **options):
    result = run(command, *arguments, "--json", **options)
    assert result.exit_code == 0, result.output
    return keys(json.loads(result.stdout), f"json {command} ")


def python_interface(tracer):
    for name in nanprobe.__all__:
        value = getattr(nanprobe, name)
        yield f"python {name}"
        if dataclasses.is_dataclass(value):
            for place, field in enumerate(dataclasses.fields(value)):
                yield f"python {name} field {place} {field.name}"
        elif inspect.isfunction(value):
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                yield f"python {name} argument {place} {each.replace(annotation=each.empty)}"
    yield from (f"python attach() .{name}" for name in dir(tracer) if not name.startswith("_"))


def command_line():
    for group in ("console_scripts", "vllm.general_plugins"):
        yield f"entry point {group} {entry_point(group).value}"
    for name, command in entry_point("console_scripts").load().commands.items():
        for parameter in command.params:
            need = "required" if parameter.required else "optional"
            yield from (f"command {name} {flag} {need}" for flag in parameter.opts)


def settings():
    message = run("list", env={"NANPROBE_LEVL": "deep"}).output
    return (f"setting {key}" for key in re.findall(r"\w+", message.partition("The keys are")[2]))


def running_worker(folder, model):
    """The commands that need a worker, and the metrics that vLLM would serve for it."""
    stop = threading.Event()

    def serve():
        while not stop.wait(0.05):
            model(torch.ones(2, 4))

    traffic = threading.Thread(target=serve)
    traffic.start()
    try:
        while not re.search(r'(?s)"armed".*"overflow"', run("status", folder, "--json").stdout):
            time.sleep(0.05)
        for command in ("status", "capture", "pause", "resume"):
            yield from json_keys(command, folder)
        entry_point("vllm.general_plugins").load()()
        deadline = time.monotonic() + 30
        while not REGISTRY.get_sample_value("nanprobe_workers") and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        stop.set()
        traffic.join()
    for family in REGISTRY.collect():
        if family.name.startswith("nanprobe"):
            yield f"metric {family.name} {family.type}"
            yield from (f"metric {each.name} {each.labels}" for each in family.samples)


def files(incident, bundle):
    yield from (f"file {path.name}" for path in incident.iterdir())
    yield from keys(json.loads((incident / "incident.json").read_text()), "file incident.json ")
    with safe_open(incident / "snapshot.safetensors", "pt") as file:
        for key, text in file.metadata().items():
            yield from keys(json.loads(text), f"file snapshot.safetensors {key}")
    with h5py.File(incident / "timeline.h5") as file:
        yield from (f"file timeline.h5 {group}/{name}" for group in file for name in file[group])
    with zipfile.ZipFile(bundle) as archive:
        for member in archive.namelist():
            yield f"file bundle {Path(member).name}"
            if member.endswith(("bundle.json", "analysis.json")):
                yield from keys(json.loads(archive.read(member)), f"file {Path(member).name} ")


def surface(scratch):
    folder = scratch / "incidents"
    os.environ.update(NANPROBE="1", NANPROBE_DIR=str(folder), NANPROBE_SERVER_ID="pinned")
    os.environ["NANPROBE_AUDIT"] = "1"
    model = torch.nn.Sequential(torch.nn.Linear(4, 4)).half().requires_grad_(False)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    model[0].weight.fill_(4)
    with nanprobe.attach(model) as tracer:
        for _ in range(2):  # an overflow, which the reference shows, and then its repeat
            model(torch.full((2, 4), 60000.0))
            [incident] = tracer.incidents
        yield from python_interface(tracer)
        yield from running_worker(folder, model)
    yield from command_line()
    yield from settings()
    for path in (GOLDEN, incident):
        for command in ("show", "list", "triage", "replay"):
            yield from json_keys(command, path)
    yield from json_keys("check", input=json.dumps(REPLY))
    yield from json_keys("minimize", incident, "-o", scratch / "small.safetensors")
    yield from json_keys("report", incident, "-o", scratch / "bundle.zip", "--tensors")
    yield from files(incident, scratch / "bundle.zip")


if __name__ == "__main__":
    sys.modules["vllm"] = None  # so that the result is the same with and without it
    with tempfile.TemporaryDirectory() as scratch:
        print("\n".join(sorted(set(surface(Path(scratch))))))
