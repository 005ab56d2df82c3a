import pytest
import torch

from rig import marlin


@pytest.mark.slow
def test_the_layout_is_that_of_vllms_own_reference():
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test

    codes = torch.randint(16, (64, 128), generator=torch.Generator().manual_seed(0)).int()
    order = marlin_utils_test.get_weight_perm(4)
    words = marlin_utils_test.marlin_weights(codes, 64, 128, 4, order)
    assert marlin.to_tiles(codes).equal(words)
    assert marlin.from_tiles(words).equal(codes)
    scales = torch.arange(256.0).view(2, 128)
    assert marlin.plain_scales(marlin_utils.marlin_permute_scales(scales, 64, 128, 32)).equal(
        scales
    )
