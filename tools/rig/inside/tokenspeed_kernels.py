"""Swaps TokenSpeed's MLA decode for a stand-in. vLLM imports it afresh in each call."""

from rig import environment
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.leaves import paged


def install(binder: Binder) -> None:
    module = patchable("tokenspeed_mla")
    hints = ["workspace_buffer", "qk_rope_head_dim", "max_seq_len", "min_split_kv"]
    module.tokenspeed_mla_decode = binder.function(
        module.tokenspeed_mla_decode, "decode", paged.tokenspeed_decode, hints
    )
    module.get_num_sm = lambda device: environment.gpu().multiprocessors
    module.warmup_compile_prefill = lambda **_: None
