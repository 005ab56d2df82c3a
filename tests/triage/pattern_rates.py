"""Measures false alarms and speed: python -m tests.triage.pattern_rates"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.triage.fleets import HOUR, Process, groups_of, random_fleet, write


def false_alarms(count=2000):
    fleets = (groups_of(random_fleet(random.Random(seed))) for seed in range(count))
    alarms = [[each.sentence for group in groups for each in group.patterns] for groups in fleets]
    print(f"{sum(map(bool, alarms))} of {count} random fleets had a pattern", *filter(None, alarms))


def detections(hits, count=200):
    """Prompts of 8192 tokens or more fail, in fleets that also have hits at random."""
    found = sum(finds_planted(seed, hits) for seed in range(count))
    print(f"{hits} planted hits were found in {found} of {count} fleets")


def finds_planted(seed, hits):
    draw = random.Random(seed)
    processes = random_fleet(draw)
    for process in draw.choices(processes, k=hits):
        process.hit(draw.uniform(0, process.lifetime), kv_len=draw.randrange(8192, 16384))
    [group] = [each for each in groups_of(processes) if "prefill" in each.site]
    return ">=8192" in [pattern.value for pattern in group.patterns]


def speed(count, repeats):
    """Each incident has a worker of its own, with a heartbeat."""
    draw = random.Random(0)
    processes = [Process(f"p{n}", f"host{n % 50}", rank=n % 8) for n in range(count)]
    for process in processes:
        for age in sorted(draw.expovariate(1 / HOUR) for _ in range(1 + repeats)):
            process.random_hit(draw, age)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "nanprobe", "triage", write(processes, Path(folder))]
        before = os.times()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        spent = sum(os.times()[2:4]) - sum(before[2:4])
    print(f"{count} incidents with {repeats} repeats each took {spent:.1f} s of CPU time")


if __name__ == "__main__":
    false_alarms()
    detections(5)
    detections(9)
    speed(1000, 2)
    speed(10_000, 2)
    speed(10_000, 32)
