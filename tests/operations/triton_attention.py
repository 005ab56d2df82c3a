"""Runs vLLM's own attention kernel in Triton's interpreter, with options that the rig lacks.

For each, it prints the reference's error with the option, and with the option left out.
"""

import json

import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

from nanprobe.reference.agreement import measure
from tests.operations.cases import FP8, edited, ordinary

BY_HEAD, ONES = torch.tensor([0.5, 0.25, 2, 1]), torch.ones(2, 2)
DEFAULTS = {"window_size": (-1, -1), "softcap": 0, "softmax_scale": 0.2, "causal": True}
DEFAULTS |= dict.fromkeys(("q_descale", "k_descale", "v_descale"))
SCALES = {"k_descale": ONES / 4, "v_descale": ONES * 2, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
# The snapshot's scalars and weights, and the kernel's arguments.
OPTIONS = {
    "window": ({"sliding_window": 9}, {}, {"window_size": (8, 0)}),
    "soft_cap": ({"soft_cap": 1.5}, {}, {"softcap": 1.5}),
    "sinks": ({}, {"sinks": BY_HEAD}, {"sinks": BY_HEAD}),
    "alibi": ({"has_alibi": True}, {"alibi_slopes": BY_HEAD}, {"alibi_slopes": BY_HEAD}),
    "fp8": ({}, {}, SCALES),
}


def errors(scalars, weights, arguments):
    snapshot, pages = ordinary([(5, 30), (1, 20)], 2, 32, torch.float16, weights, **scalars)
    cache = pages["kv_cache"].to(FP8 if arguments is SCALES else torch.float16)
    q, output = (snapshot.tensors[name].tensor for name in ("q", "output"))
    indices = pages["query_start_loc"], 5, pages["seq_lens"], 35
    keywords = DEFAULTS | arguments | {"block_table": pages["block_table"]}
    unified_attention(q, *cache.chunk(2, 3), output, *indices, **keywords)
    plain = edited(snapshot, dict.fromkeys(scalars), without=weights)
    return [measure(each, range(6)).error for each in (edited(snapshot, kv_cache=cache), plain)]


torch.manual_seed(0)
print(json.dumps({name: errors(*option) for name, option in OPTIONS.items()}))
