"""Parameters that the stand-ins know, and some earlier release's kernel lacks."""

from typing import Any

# For each leaf, the values at which today's kernel computes what the earlier one did.
ADDED_SINCE: dict[str, dict[str, Any]] = {
    "attention": {"kv_quant_mode": None},
    "cache_write": {"skip_scale": False},
    "decode": {
        "cum_seq_lens_q": None,
        "is_mla": True,
        "max_q_len": None,
        "multi_ctas_kv_counter_buffer": None,
    },
    "moe": {"topk_ids": None, "expert_map": None},
    "moe_gemm": {"per_out_ch_quant": False},
    "prefill": {"backend": None},
}
