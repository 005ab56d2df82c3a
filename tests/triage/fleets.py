"""Simulated fleets: workers with healthy traffic, and the incidents that they would write."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from nanprobe.incident.record import Batch, Origin, Record, Repeat, Repeats, Request
from nanprobe.incident.store import Incident
from nanprobe.incident.workers import WORKERS, Worker
from nanprobe.triage import triage

HOUR = 3600
EPOCH = 1_772_000_000
PREFILL = Origin("model.layers.3.attn.prefill", 3, "attention.prefill", "FLASH_ATTN (FA4)", 0, 4)
MOE = Origin("model.layers.5.mlp", 5, "moe", "TRITON", 0, 9)
# Phase, KV length and batch size, to a count. 3% of the prefills have a KV length of 8192 or more.
TRAFFIC = {
    ("prefill", 256, 4): 50_000,
    ("prefill", 1024, 8): 45_000,
    ("prefill", 2048, 64): 2_000,
    ("prefill", 8192, 8): 3_000,
    ("decode", 256, 4): 500_000,
    ("decode", 1024, 8): 380_000,
    ("decode", 2048, 64): 20_000,
}


@dataclass
class Process:
    name: str
    host: str = "host0"
    rank: int = 0
    world_size: int = 1
    started: int = EPOCH
    lifetime: float = 48 * HOUR
    traffic: dict = field(default_factory=TRAFFIC.copy)
    records: dict = field(default_factory=dict)

    def hit(self, age, phase="prefill", kv_len=300, batch_size=4, origin=PREFILL, **more):
        """As a worker does, it writes one incident for a site and cause, and counts the rest."""
        step, cause = int(age * 20) + 1, more.get("cause", "computed")
        time = datetime.fromtimestamp(self.started + age, UTC).isoformat()
        request = Request(more.get("request", f"{self.host}-{step}"), phase, 1, kv_len, True)
        if first := self.records.get((origin.site, cause)):
            recent = [*first.repeats.recent, Repeat(step, time, [request], batch_size)][-32:]
            record = replace(first, repeats=Repeats(first.repeats.count + 1, 0, recent))
        else:
            others = [Request(f"other-{n}", "decode", 1, 99, False) for n in range(batch_size - 1)]
            record = Record(
                *(1, f"{self.name}-{len(self.records)}", time, step, cause),
                replace(origin, rank=self.rank),
                Batch(batch_size, batch_size, [request, *others]),
                environment={"host_id": self.host, "gpu_id": self.gpu, "uptime_seconds": age}
                | {"parallel": {"world_size": self.world_size}, "model": "kimi"},
                worker=self.name,
                exposure=self._exposure(age),
            )
        self.records[origin.site, cause] = record

    def random_hit(self, draw, age, *, by_step=False, **more):
        weights = [n / (cell[2] if by_step else 1) for cell, n in self.traffic.items()]
        [(phase, length, size)] = draw.choices(list(self.traffic), weights)
        shape = phase, draw.randrange(length, 2 * length), size
        self.hit(age, *shape, **{"origin": MOE, **more})
        return shape

    @property
    def gpu(self):
        return f"{self.host}-gpu{self.rank}"

    @property
    def heartbeat(self):
        times = self.started, self.started + math.ceil(self.lifetime)
        counts = int(self.lifetime * 20), self._exposure(self.lifetime)
        return Worker(self.name, self.rank, "armed", *times, self.host, self.gpu, *counts)

    def _exposure(self, age):
        table = {}
        for (phase, length, size), count in self.traffic.items():
            by_size = table.setdefault(phase, {}).setdefault(str(length), {})
            by_size[str(size)] = int(count * age / HOUR)
        return table


def server(name, ranks, **options):
    return [Process(f"{name}r{n}", rank=n, world_size=ranks, **options) for n in range(ranks)]


def random_fleet(draw):
    """No shape, place or age is to blame. But workers differ, and hits come in clusters."""
    processes, ranks, by_step = [], draw.choice([1, 1, 2, 4]), draw.random() < 0.5
    mean_wait = draw.choice([5, 30, 100]) * HOUR
    origins = [replace(MOE, site=f"site{n}") for n in range(draw.randint(1, 3))]
    for number in range(draw.randint(6, 24)):
        traffic = {cell: count * draw.lognormvariate(0, 1.5) for cell, count in TRAFFIC.items()}
        started, lifetime = EPOCH + draw.randrange(500 * HOUR), draw.uniform(1, 90) * HOUR
        options = {"started": started, "lifetime": lifetime, "traffic": traffic}
        workers = server(f"s{number}", ranks, host=f"host{draw.randrange(5)}", **options)
        processes += workers
        for origin in origins:
            _strike(draw, draw.choice(workers), origin, mean_wait, by_step)
    return processes


def _strike(draw, process, origin, mean_wait, by_step):
    age = draw.expovariate(1 / mean_wait)
    is_spoilt = draw.random() < 0.2  # fails far more often once it has failed
    for _ in range(40):
        if age > process.lifetime:
            return
        name = f"{process.name}-{age}"
        shape = process.random_hit(draw, age, by_step=by_step, origin=origin, request=name)
        for later in range(1, draw.choice([1, 1, 1, 12])):  # the same request, step after step
            process.hit(
                age + later / 20, "decode", shape[1] + later, shape[2], origin, request=name
            )
        age += 1 + draw.expovariate((100 if is_spoilt else 1) / mean_wait)


def groups_of(processes, *, heartbeats=True):
    records = [record for process in processes for record in process.records.values()]
    incidents = [Incident(record, Path(record.id), None) for record in records]
    return triage(incidents, [each.heartbeat for each in processes if heartbeats]).groups


def write(processes, root):
    """One incident folder for each host."""
    for process in processes:
        (beats := root / process.host / WORKERS).mkdir(parents=True, exist_ok=True)
        (beats / f"{process.name}.json").write_text(json.dumps(asdict(process.heartbeat)))
        for record in process.records.values():
            (folder := root / process.host / record.id).mkdir()
            (folder / "incident.json").write_text(record.to_json())
    return root
