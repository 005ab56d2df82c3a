"""Starts vLLM on the rig with nanprobe on, and collects what it writes."""

import contextlib
import math
import shutil
from pathlib import Path

from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.incident.timeline import read_timeline
from rig import Engine, graphs
from tests.helpers import cli_json, launches_in

SHORT = [5, 6, 7]
MEDIUM = [9, 8, 7, 6, 5, 4]
LONG = [3 + place * place % 499 for place in range(20)]
CHUNKED = [3 + place * place % 499 for place in range(100)]  # more than one step holds
STEP_TOKENS = 64
BAD_TOKEN = 511


class Traced:
    def __init__(self, engine, folder):
        self.engine, self.folder = engine, folder

    def run(self, prompts, *faults, **sampling):
        """Returns the replies, and the incidents that they caused."""
        self.clear()
        self.engine.plant(*faults)
        return self.engine.generate(prompts, **sampling), self.incidents()

    def incidents(self):
        self.engine.on_workers(lambda worker: worker.nanprobe_tracer.flush(60))
        return cli_json("list", self.folder)

    def launches_in_a_decode(self):
        """Counts nanprobe's operators in one healthy step, for a request that needs every stage."""

        def count(llm, steps):
            import torch
            from vllm import SamplingParams

            stages = {"top_p": 0.9, "top_k": 20, "logprobs": 1, "seed": 0}
            sampling = SamplingParams(max_tokens=steps, ignore_eos=True, **stages)
            with torch.profiler.profile() as profile:
                llm.generate([{"prompt_token_ids": SHORT}], sampling, use_tqdm=False)
            return launches_in(profile)

        self.engine.plant()
        return self.engine.on_llm(count, 3) - self.engine.on_llm(count, 2)

    def launches_in_a_graph(self):
        """nanprobe's operators in the graph that was captured last, the smallest full one."""
        [names] = self.engine.on_workers(lambda worker: graphs.captured[-1].names)
        return [name.removeprefix("nanprobe::") for name in names if name.startswith("nanprobe::")]

    @contextlib.contextmanager
    def edited_weight(self, name, edit):
        """As a bad checkpoint would have it, without the cost of another start."""

        def swap(worker, restore):
            weight = worker.get_model().get_parameter(name).data
            healthy = vars(worker).setdefault("healthy_weights", {})
            if restore:
                weight.copy_(healthy.pop(name))
            else:
                healthy[name] = weight.clone()
                edit(weight)

        self.engine.on_workers(swap, False)
        try:
            yield
        finally:
            self.engine.on_workers(swap, True)

    def bad_weight(self, name, row=0):
        return self.edited_weight(name, lambda weight: weight[row, :1].fill_(math.nan))

    def fill_cache(self, value, first_block=0):
        """Blocks keep what their last request left in them, and this stands for that."""

        def fill(worker):
            import torch

            with torch.inference_mode():
                for module in worker.get_model().modules():
                    if hasattr(module, "kv_cache"):
                        module.kv_cache[first_block:].fill_(value)

        self.engine.on_workers(fill)

    def clear(self):
        """Forgets the incidents, and the cached prefixes that their faults may have spoilt."""
        assert self.engine.on_llm(lambda llm: llm.reset_prefix_cache())
        for child in self.folder.glob("*-step*"):
            shutil.rmtree(child)


@contextlib.contextmanager
def traced_engine(model, folder, switch="1", env=None, **options):
    settings = {"NANPROBE_DIR": str(folder / "incidents"), "NANPROBE_SNAPSHOT_INTERVAL": "0"}
    env = {"NANPROBE": switch, **settings, **(env or {})}
    options.setdefault("max_num_batched_tokens", STEP_TOKENS)
    with Engine(model, folder, env=env, **options) as engine:
        yield Traced(engine, folder / "incidents")


class Engines:
    """Engines of one model that share a compile cache for each mode, as restarts do."""

    def __init__(self, model, folders):
        self._model, self._folders = model, folders
        self._root = folders.mktemp("caches")
        self._served = {}

    def cache(self, mode):
        return self._root / mode

    @contextlib.contextmanager
    def start(self, mode, switch, **options):
        if mode == "compiled":  # this mode also stands for a cache folder that the user chose
            options["compilation_config"] = {"cache_dir": str(self.cache(mode) / "chosen")}
        folder = self._folders.mktemp(mode)
        options |= {"mode": mode, "cache": self.cache(mode)}
        with traced_engine(self._model, folder, switch, **options) as traced:
            traced.engine.plant()
            self._served.setdefault((mode, switch), served(traced.engine))
            yield traced

    def served(self, mode, switch):
        """What the first such engine answered. Starts one if none has run yet."""
        if (mode, switch) not in self._served:
            with self.start(mode, switch):
                pass
        return self._served[mode, switch]


def spoil_one_embedding(weights):
    weights["model.embed_tokens.weight"][BAD_TOKEN, 3] = math.nan


def served(engine):
    engine.on_llm(lambda llm: llm.reset_prefix_cache())  # a cached prefix rounds differently
    sampling = {"temperature": 0.8, "top_p": 0.95, "seed": 1, "logprobs": 2}
    replies = engine.generate([SHORT, LONG, CHUNKED], **sampling)
    return [(reply.token_ids, reply.logprobs) for reply in replies]


def snapshot_of(incident):
    return read_snapshot(Path(incident["path"]) / "snapshot.safetensors")


def timeline_of(incident):
    return read_timeline(Path(incident["path"]) / "timeline.h5")
