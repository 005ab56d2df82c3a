"""The checks of `nanprobe doctor`. None imports an engine."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from nanprobe import settings as settings_module
from nanprobe.device import ops
from nanprobe.device.link import HostLink
from nanprobe.device.selftest import Forward, self_test
from nanprobe.engines.profile import ENGINES, Check, profile_of
from nanprobe.errors import SettingsError
from nanprobe.settings import Settings
from nanprobe.tracer.identity import describe_environment


def run_checks() -> Iterator[Check]:
    try:
        settings = settings_module.load()
    except SettingsError as error:
        settings = Settings()
        yield Check("settings", "failed", str(error))
        yield Check("folder", "skipped", "the settings are wrong")
    else:
        if settings_module.is_on():
            yield Check("settings", "ok", f"level {settings.level}")
        else:
            yield Check("settings", "warning", "tracing is off here; set NANPROBE=1 for the server")
        problem = _folder_problem(settings.dir)
        yield Check(
            "folder", "failed" if problem else "ok", problem or f"{settings.dir} is writable"
        )
    for engine in ENGINES:
        yield from (check() for check in profile_of({"engine": engine}).checks)
    yield from _self_tests(settings)


def _folder_problem(folder: Path) -> str | None:
    """Create the folder if need be, and say why it cannot be used, if it cannot."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror}); set NANPROBE_DIR to one that can"
    return None


def _self_tests(settings: Settings) -> Iterator[Check]:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    for name, prepare in (("eager", None), ("compiled", _compiled), ("cuda graph", _captured)):
        if prepare is _captured and not has_gpu:
            yield Check(name, "skipped", "there is no GPU here")
            continue
        try:
            kernels = ops.choose_kernels(settings.kernels, device)
            self_test(link := HostLink(device), kernels, prepare)
            if prepare is not _compiled:  # which would not keep a table's addresses
                self_test(link, kernels, prepare, holds=True)
        except Exception as error:
            yield Check(name, "failed", f"{type(error).__name__}: {error}")
        else:
            where = describe_environment(device)["device"]
            yield Check(name, "ok", f"the {kernels} kernels found a planted NaN on {where}")


def _compiled(forward: Forward, values: torch.Tensor) -> Callable[[], object]:
    return functools.partial(torch.compile(forward, fullgraph=True), values)


def _captured(forward: Forward, values: torch.Tensor) -> Callable[[], object]:
    forward(values)  # loads the kernels, which a capture may not do
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward(values)
    return graph.replay
