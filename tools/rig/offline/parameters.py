"""The parameters of the functions that a script calls in packages which are not installed here."""

import inspect

# As in flash-attn-4 4.0.0b43, flash-attn 2.8.3 and its hopper folder, and FlashMLA's repository.
# Those after the bar have defaults. tests/compat/test_upstream.py holds FA4's against its wheel.
_PARAMETERS = {
    "_flash_attn_fwd": """q k v | qv cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q
        max_seqlen_k min_seqlen_k page_table softmax_scale causal softcap window_size_left
        window_size_right learnable_sink tile_mn mma_pv_is_rs intra_wg_overlap num_splits pack_gqa
        _arch score_mod mask_mod block_sparse_tensors return_lse out lse aux_tensors aux_scalars
        scales gather_kv_indices scheduler_metadata seqlen_k_per_split disable_scheduler_metadata
        gather_bwd_recompute_p config""",
    "fwd": """q k v | k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q
        seqused_k max_seqlen_q max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin
        seqlens_rotary q_descale k_descale v_descale softmax_scale is_causal window_size_left
        window_size_right attention_chunk softcap is_rotary_interleaved scheduler_metadata
        num_splits pack_gqa sm_margin""",
    "get_scheduler_metadata": """batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv
        headdim cache_seqlens | qkv_dtype headdim_v cu_seqlens_q cu_seqlens_k_new cache_leftpad
        page_size max_seqlen_k_new causal window_size attention_chunk has_softcap num_splits
        pack_gqa sm_margin""",
    "_flash_attn_varlen_forward": """q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k
        dropout_p softmax_scale causal | window_size_left window_size_right softcap alibi_slopes
        return_softmax block_table leftpad_k seqused_k zero_tensors""",
    "flash_mla_with_kvcache": """q k_cache block_table cache_seqlens head_dim_v
        tile_scheduler_metadata | num_splits softmax_scale causal is_fp8_kvcache indices attn_sink
        extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length""",
    "flash_mla_sparse_fwd": "q kv indices sm_scale | d_v attn_sink topk_length",
}


def signature_of(name: str) -> inspect.Signature:
    needed, optional = (each.split() for each in _PARAMETERS[name].split("|"))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [inspect.Parameter(each, kind) for each in needed]
        + [inspect.Parameter(each, kind, default=None) for each in optional]
    )
