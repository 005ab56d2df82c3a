"""Some models bring an attention class of their own, which must not pass in silence."""

from types import SimpleNamespace

import pytest

from nanprobe.engines.vllm import attention


@pytest.mark.slow
def test_it_is_listed_as_unwatched_and_a_cache_or_a_mamba_layer_is_not():
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    def layer(name, base):
        kind = type(name, (base,), {})
        kind.__abstractmethods__ = frozenset()
        return kind()

    layers = {
        "own": layer("MultiHeadLatentAttention", AttentionLayerBase),
        "cache": layer("DeepseekV4IndexerCache", AttentionLayerBase),
        "linear": layer("GatedDeltaNetAttention", MambaBase),
    }
    gaps = {}
    attention.watch(SimpleNamespace(modules=layers.items, skip=gaps.__setitem__))
    assert list(gaps) == ["own"]
    assert "MultiHeadLatentAttention" in gaps["own"]
