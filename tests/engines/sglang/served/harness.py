"""Starts SGLang's HTTP server on the rig with nanprobe on, and collects what it writes."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from nanprobe.incident.orders import capture_order
from nanprobe.incident.snapshot_file import read_snapshot, write_snapshot
from nanprobe.incident.workers import read_workers
from nanprobe.replay.compare import compare
from rig import Fault
from rig.faults import FaultFolder
from rig.sglang import Server, environment
from tests.helpers import cli_json, embedded_record, run_cli, wait_until

IS_FORK = not Path(find_spec("sglang").submodule_search_locations[0], "srt/plugins").exists()
SHORT = [5, 6, 7]
MEDIUM = [9, 8, 7, 6, 5, 4]
LONG = [3 + place * place % 499 for place in range(20)]
CHUNKED = [4 + place * place % 499 for place in range(100)]  # more than one step holds
PROMPTS = [SHORT, LONG, MEDIUM]  # which decode in the graph for four

DECODE_GRAPHS = ["--cuda-graph-bs" if IS_FORK else "--cuda-graph-bs-decode", "1", "4"]
PREFILL_GRAPHS = ["--cuda-graph-bs-prefill", "16", "48"]
NO_PREFILL_GRAPHS = [] if IS_FORK else ["--cuda-graph-backend-prefill", "disabled"]
SHARED_APART = ["--disable-shared-experts-fusion"]


class Traced:
    def __init__(self, server, folder, ranks):
        self.server, self.folder, self.ranks = server, folder, ranks

    def run(self, prompts, *faults, flush=True, **sampling):
        """Returns the replies, and the incidents that they caused."""
        if flush:
            self.clear()
        self.server.plant(*faults)
        replies = self.server.generate(prompts, **sampling)
        self.server.plant()
        return replies, self.incidents()

    def incidents(self):
        self.server.on_ranks(lambda scheduler: scheduler.nanprobe_tracer.flush(60), self.ranks)
        return cli_json("list", self.folder)

    def clear(self):
        """Forgets the incidents, and the cached prefixes that their faults may have spoilt."""
        wait_until(lambda: self.server.request("POST", "/flush_cache")[0] == 200)
        for child in self.folder.glob("*-step*"):
            shutil.rmtree(child)

    def check_references(self, *patterns, prompts=(*PROMPTS, CHUNKED)):
        """Takes a healthy call of each site, and holds it against its reference."""
        workers = [each.id for each in read_workers(self.folder)[0]]
        self.clear()

        def serve():
            wait_until(lambda: self.server.request("POST", "/flush_cache")[0] == 200)
            found = self.run(prompts, flush=False)[1]
            assert {each["cause"] for each in found} <= {"manual"}
            return len(found) == len(patterns) * len(workers) and found

        with contextlib.ExitStack() as orders:
            for pattern in patterns:
                orders.enter_context(capture_order(self.folder, pattern, workers, 300))
            found = wait_until(serve, 240)
        for incident in found:
            agreement = compare(snapshot_of(incident), lambda done, total: None).agreement
            assert agreement.error < agreement.tolerance, (incident["origin"]["site"], agreement)
        return found

    def replay(self, *arguments, faults=()):
        """Runs a command, or a script, where FlashInfer's stand-ins have these faults."""
        folder = self.server.folder / "offline"
        folder.mkdir(exist_ok=True)
        FaultFolder(folder).plant(faults)
        command = [sys.executable, "-m", "rig.sglang.offline", *map(str, arguments)]
        return subprocess.run(command, env=environment(folder), capture_output=True, text=True)

    def replay_json(self, *arguments, faults=()):
        done = self.replay(*arguments, "--json", faults=faults)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@contextlib.contextmanager
def traced_server(model, folder, args, env=None, ranks=1):
    args = [*args, "--tp-size", str(ranks)]
    incidents = folder / "incidents"
    own = {"NANPROBE": "1", "NANPROBE_DIR": str(incidents), "NANPROBE_SNAPSHOT_INTERVAL": "0"}
    # Every row of every forward is bad until the server has started.
    faults = [Fault(leaf, rows="all", during="warm_up") for leaf in ("prefill", "decode", "moe")]
    with Server(model, folder, args, env=own | (env or {}), faults=faults) as server:
        yield Traced(server, incidents, ranks)
    assert not [x for x in server.log.splitlines() if "nanprobe:" in x and " failed" in x]


def id_of(reply):
    return reply["meta_info"]["id"]


def bad_request(incident):
    [request] = [each for each in incident["batch"]["requests"] if each["affected"]]
    return request["id"], request["phase"], request["kv_len"]


def assert_replays(traced, incident, fault):
    """The kernel fails with the fault, and without it computes what the reference does."""
    result = traced.replay_json("replay", incident["path"], faults=[fault])
    assert (result["reference"], result["native"]) == ("finite", "reproduced"), result
    file = Path(incident["path"]) / "snapshot.safetensors"
    record = dataclasses.replace(embedded_record(file), cause="mismatch")
    write_snapshot(copy := traced.server.folder / "copy.safetensors", read_snapshot(file), record)
    sound = traced.replay_json("replay", copy)["native_details"]
    assert (sound["runs"] > 0, sound["failures"]) == (True, 0), sound
    return result


def served(server):
    wait_until(lambda: server.request("POST", "/flush_cache")[0] == 200)
    server.plant()
    replies = [*server.generate([CHUNKED]), *server.generate([LONG], temperature=0.8, top_p=0.9)]
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


def report_of(incident, folder):
    assert run_cli("report", incident["path"], "-o", folder / "report.md").exit_code == 0
    return (folder / "report.md").read_text()


def snapshot_of(incident):
    return read_snapshot(Path(incident["path"]) / "snapshot.safetensors")
