"""`nanprobe replay` on the largest snapshots that are expected: its time and its peak memory."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator

from bench import calls
from bench.figures import Row, figure

# A child's ru_maxrss starts from its parent's, so the child reads its own high-water mark.
_COMMAND = """
import atexit, pathlib, sys
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
from nanprobe.cli import main
main()
"""


def rows() -> Iterator[Row]:
    yield cost("a 128K-token decode", calls.decode(128 << 10), 3)
    yield cost("an 8K-query prefill over 64K keys", calls.prefill(8 << 10, 64 << 10), 1)


def cost(name: str, call: calls.Call, runs: int) -> Row:
    seconds, peaks = [], []
    with calls.tracing([call.site], arena_size=512 << 20) as tracer:  # so that all of it is kept
        tracer.begin(call.batch())
        call.spoilt().probe()
        tracer.flush(120)
        command = [sys.executable, "-c", _COMMAND, "replay", "--json", str(tracer.incidents[0])]
        for _ in range(runs):
            started = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            seconds.append(time.perf_counter() - started)
            peaks.append(int(re.findall(r"VmHWM:\s+(\d+) kB", done.stderr)[-1]) << 10)
            if (result := json.loads(done.stdout))["reference"] != "finite":
                raise RuntimeError(f"the replay of {name} gave no verdict: {result['conclusion']}")
    beside = {"time": figure(seconds, "s"), "rows": figure([result["reference_details"]["rows"]])}
    return Row(f"Replay of {name}, peak memory", figure(peaks, "GiB"), 4, beside=beside)
