"""What the plugin's imports add to a process that has imported vLLM."""

import importlib
import json
import os
import subprocess
import sys
import time

_SAMPLES = 7


def seconds() -> tuple[list[float], list[float]]:
    """With tracing off, and on."""
    # By its path, so that nothing has imported nanprobe before.
    printed = subprocess.check_output([sys.executable, "-P", __file__])
    off, on = json.loads(printed.splitlines()[-1])
    return off, on


def _register(switch: str) -> float:
    """In a forked child, which has vLLM's imports and none of an earlier sample's."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.environ["NANPROBE"], started = switch, time.perf_counter()
        importlib.import_module("nanprobe.engines.vllm").register()
        if switch:
            importlib.import_module("nanprobe.engines.vllm.startup")
        os.write(writing, str(time.perf_counter() - started).encode())
        os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with os.fdopen(reading) as answer:
        return float(answer.read())


if __name__ == "__main__":
    importlib.import_module("vllm.v1.worker.worker_base")
    print(json.dumps([[_register(switch) for _ in range(_SAMPLES)] for switch in ("", "1")]))
