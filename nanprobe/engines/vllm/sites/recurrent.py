"""Recurrent layers: GDN, KDA and Mamba2."""

from nanprobe.engines.vllm.plan import Plan


def watch(plan: Plan) -> None:
    pass
