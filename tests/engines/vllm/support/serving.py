"""The real `vllm serve` with nanprobe on, as an operator sees it."""

import contextlib
import fcntl

from prometheus_client.parser import text_string_to_metric_families

from rig import Server
from tests.helpers import wait_until


def serve(model, folder, env=None, **options):
    env = {"NANPROBE": "1", "NANPROBE_DIR": str(folder / "incidents"), **(env or {})}
    return Server(model, folder, env=env, max_num_batched_tokens=64, **options)


def wait_for_incidents(server, count):
    wait_until(lambda: server.log.count("Next: nanprobe show") >= count)


def metrics(server):
    """Each of nanprobe's samples, by its name and then its labels' values."""
    status, text = server.request("GET", "/metrics")
    assert (status, "vllm:" in text) == (200, True)
    return {
        (sample.name, *(sample.labels[key] for key in sorted(sample.labels))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("nanprobe_")
    }


@contextlib.contextmanager
def busy_folder(incidents):
    """Keeps every writer waiting, as another server's would."""
    with (incidents / ".workers" / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
