"""The scans of recurrent state, in PyTorch, in Triton's interpreter and compiled."""

import contextlib
from unittest import mock

import pytest
import torch

from nanprobe.device import kernels, layout
from nanprobe.device.kernels import states as triton_states
from nanprobe.device.states import PlainStore, Requests, StateShape, StateSurvey, peaks_of
from nanprobe.numerics.formats import as_integers
from ptxsim.kernel import Simulated

HEADS, HISTORY, CHANNELS, DRAFTS, SLOTS = 2, 3, 10, 2, 9
# Their slots: the first is past a block's end, and the third accepted a draft token.
TABLE = [[0, 1, 0], [2, 0, 0], [3, 4, 0], [5, 0, 0], [SLOTS, 0, 0]]
LENGTHS, QUERIES, ACCEPTED = [17, 9, 8, 4, 6], [1, 1, 2, 4, 1], [1, 1, 2, 1, 1]


class Stores:
    """Two layers' pages, in which the convolution's state has its channels first."""

    def __init__(self, shape, device):
        conv_bytes = CHANNELS * (HISTORY + DRAFTS) * 2 + 12
        self.memory = torch.zeros(2, SLOTS, conv_bytes + shape.state_bytes, dtype=torch.uint8)
        self.memory = self.memory.to(device)
        table = torch.tensor(TABLE, dtype=torch.int32, device=device)
        self.layers, generator = [], torch.Generator().manual_seed(0)
        for pages in self.memory:
            conv = pages[:, : conv_bytes - 12].view(torch.bfloat16).unflatten(1, (CHANNELS, -1)).mT
            state = pages[:, conv_bytes:].view(shape.state_dtype).unflatten(1, shape.state)
            for each in (conv, state):
                each.copy_(torch.randn(each.shape, generator=generator))
            self.layers.append(PlainStore(state, conv, table, 16))

        def integers(values, dtype=torch.int32):
            return torch.tensor(values, dtype=dtype, device=device)

        starts = integers([0, *QUERIES]).cumsum(0).int()
        backwards = integers([4, 3, 2, 1, 0], torch.int64)
        self.requests = Requests(5, integers(LENGTHS), starts, integers(ACCEPTED[::-1]), backwards)


@contextlib.contextmanager
def simulated(capability):
    """The kernels may read the stores, which they get as addresses, and nothing else."""
    both = {
        name: Simulated(getattr(triton_states, name), capability)
        for name in ("before_kernel", "after_kernel")
    }

    def reading(launch):
        def run(survey, stores, *rest):
            for kernel in both.values():
                layers = stores if isinstance(stores, list) else [stores]
                kernel.readable = [tensor for each in layers for tensor in each[:3]]
            launch(survey, stores, *rest)

        return run

    launches = {
        x: reading(getattr(kernels, x)) for x in ("scan_states_before", "scan_states_after")
    }
    with mock.patch.multiple(triton_states, **both), mock.patch.multiple(kernels, **launches):
        yield
    assert [kernel.variants for kernel in both.values()] == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_requests_own_state_is_scanned_and_kept(target, dtype):
    name, device, capability = target
    shape = StateShape((HEADS, 48, 50), dtype, (HISTORY, CHANNELS), torch.bfloat16)
    stores = Stores(shape, device)
    layers, requests = stores.layers, stores.requests
    state, conv = layers[1][:2]
    state[4, 1, -1, -1] = -torch.inf
    state[3], conv[3, 0], conv[3, -1] = torch.nan, torch.nan, torch.nan  # none of these is read
    conv[2, 2, -1] = torch.nan
    untouched = stores.memory.clone()

    with simulated(capability) if capability else contextlib.nullcontext():
        survey = StateSurvey(state.device, name, shape, 2, 6, 2 * shape.bytes)
        survey.scan_before(layers, requests, 1, 1, range(1, 3))
        after = state.new_zeros(sum(QUERIES), HEADS)
        survey.scan_after(layers[1], 1, requests, 3, after)
        findings = survey.findings.to("cpu", copy=True)
        kept_starts = survey.kept_starts.tolist()
        survey.scan_before(layers, requests._replace(mapped_slots=2), 0, 0, range(0))

    assert torch.equal(stores.memory, untouched)
    assert findings[..., layout.STATE_SLOT].tolist() == [[1, 2, 3, 5, 0, 0]] * 2
    assert findings[..., layout.SCANNED_AT].tolist() == [[0, 9, 8, 4, 6, 0]] * 2
    for found, (states, convs, *_) in zip(findings, layers, strict=True):
        expected = states[[2, 4]].flatten(2).abs().amax(2).float().cpu()
        assert torch.equal(peaks_of(found[1:3, layout.STATE_PEAKS :], dtype), expected)
        expected = torch.stack([convs[2, :3], convs[3, 1:4]]).abs().amax((1, 2)).float().cpu()
        peaks = peaks_of(found[1:3, layout.CONV_PEAK], torch.bfloat16)
        torch.testing.assert_close(peaks, expected, rtol=0, atol=0, equal_nan=True)
        assert (found[3:5, layout.CONV_PEAK :] == -1).all()  # a new request, and a wild slot

    assert kept_starts == [[0] * 7, [0, 0, 1, 2, 2, 2, 2]]
    assert torch.equal(survey.kept_state, as_integers(state)[[2, 4]])
    assert torch.equal(survey.kept_conv, as_integers(torch.stack([conv[2, :3], conv[3, 1:4]])))
    assert torch.equal(after[7], state[5].flatten(1).abs().amax(1))
    assert after.any(1).nonzero().tolist() == [[7]]
    assert survey.findings[0, :, layout.STATE_SLOT].tolist() == [1, 0, 0, 0, 0, 0]
    assert not survey.kept_starts.any()


def test_a_state_of_another_layout_never_reaches_a_kernel():
    shape = StateShape((HEADS, 4, 4), torch.float32, (HISTORY, CHANNELS), torch.bfloat16)
    stores, survey = Stores(shape, "cpu"), StateSurvey(torch.device("cpu"), "torch", shape, 1, 6, 0)
    turned = stores.layers[0]._replace(state=stores.layers[0].state.mT)
    with pytest.raises(ValueError, match="laid out"):
        survey.scan_before([turned], stores.requests, 0, 0, range(0))
