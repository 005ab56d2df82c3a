"""Looks at recurrent state, which a layer overwrites before its probe runs.

One launch before the forward scans the states of all layers, and may copy those of one. It lies
outside any graph, and leaves what it found in buffers that each layer's probe takes as operands.
It raises no hit of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nanprobe.device import layout, ops
from nanprobe.device.selftest import SelfTestError
from nanprobe.numerics.formats import as_integers, values_of

_LARGEST_ARGUMENT = (1 << 31) - 1  # a larger one would select another variant of a kernel


@dataclass(frozen=True)
class StateShape:
    """What one request keeps in one layer."""

    state: tuple[int, int, int]  # heads, values, keys
    state_dtype: torch.dtype
    conv: tuple[int, int]  # the earlier tokens that the convolution reads, and its channels
    conv_dtype: torch.dtype

    @property
    def state_bytes(self) -> int:
        return math.prod(self.state) * self.state_dtype.itemsize

    @property
    def bytes(self) -> int:
        return self.state_bytes + math.prod(self.conv) * self.conv_dtype.itemsize + 15 & -16

    def unpack(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """View rows of `bytes` bytes as states and convolution states."""
        state = entries[:, : self.state_bytes].view(self.state_dtype)
        conv = entries[:, self.state_bytes :].view(self.conv_dtype)[:, : math.prod(self.conv)]
        return state.unflatten(1, self.state), conv.unflatten(1, self.conv)


class Store(Protocol):
    """One layer's paged state. The engine may allocate it anew, so nothing here is held on to."""

    @property
    def state(self) -> Tensor:
        """Slots, heads, values, keys. Each slot is contiguous."""

    @property
    def conv(self) -> Tensor:
        """Slots, tokens, channels."""

    @property
    def table(self) -> Tensor:
        """Each request's slots, as int32."""

    @property
    def tokens_per_slot(self) -> int:
        """A request's state moves to its next slot after this many."""


class Requests(NamedTuple):
    """A step's requests, as the device has them.

    With speculation, a step leaves a state for each draft token, in the slots that follow the
    request's own. The next step reads that of the last token that was accepted.
    """

    total: int
    seq_lens: Tensor  # int32
    query_starts: Tensor  # int32
    accepted: Tensor  # int32, and at least 1
    accepted_at: Tensor  # int64: each request's place in `accepted`
    mapped_slots: int = _LARGEST_ARGUMENT


class StateSurvey:
    """The buffers, and the launches that fill them. Only the serving thread launches."""

    def __init__(
        self,
        device: torch.device,
        kernels: str,
        shape: StateShape,
        layers: int,
        requests: int,
        kept_bytes: int,
    ) -> None:
        self.shape, self.room = shape, max(1, min(requests, kept_bytes // shape.bytes))
        self._kernels = ops.implementation(ops.choose_kernels(kernels, device))
        self._addresses: list[int] = []
        with torch.inference_mode(False):
            columns = layout.STATE_PEAKS + shape.state[0]
            self.findings = torch.zeros(layers, requests, columns, dtype=torch.int32, device=device)
            # Where each request's entries lie in `kept`. Most have none.
            self.kept_starts = self.findings.new_zeros(layers, requests + 1)
            self.kept = torch.zeros(self.room, 1, shape.bytes, dtype=torch.uint8, device=device)
            self.words = self.findings.new_zeros(layers, layout.STORE_WORDS, dtype=torch.int64)
            self.kept_state, self.kept_conv = map(as_integers, shape.unpack(self.kept[:, 0]))
        self._self_test()

    def scan_before(
        self, stores: Sequence[Store], requests: Requests, first: int, layer: int, kept: range
    ) -> None:
        """Scan the requests from `first` on, in every layer, and copy those `kept` in one."""
        assert not kept or (first <= kept.start and len(kept) <= self.room)
        addresses = [len(stores[0].state)]
        addresses += [x.data_ptr() for each in stores for x in (each.state, each.table)]
        if addresses != self._addresses:
            self.words[: len(stores)] = torch.tensor([self._words(each) for each in stores])
            self._addresses = addresses
        requests = requests._replace(mapped_slots=min(requests.mapped_slots, _LARGEST_ARGUMENT))
        self._kernels.scan_states_before(self, stores, requests, first, layer, kept)

    def scan_after(
        self, store: Store, layer: int, requests: Requests, first: int, peaks: Tensor
    ) -> None:
        """Put the peak of each head's new state at its request's last row, from `first` on."""
        self._kernels.scan_states_after(self, store, layer, requests, first, as_integers(peaks))

    def _words(self, store: Store) -> list[int]:
        state, conv, table = store.state, store.conv, store.table
        found = (*state.shape[1:], conv.shape[2], state.dtype, conv.dtype, table.dtype)
        shape = self.shape
        wanted = (*shape.state, shape.conv[1], shape.state_dtype, shape.conv_dtype, torch.int32)
        # The kernels get these as bare addresses, and a wrong one would kill the CUDA context.
        is_here = all(each.device == self.words.device for each in (state, conv, table))
        if found != wanted or not (is_here and state[0].is_contiguous() and table.stride(1) == 1):
            raise ValueError(f"the recurrent state is laid out as {found}, and not as {wanted}")
        return [
            *(state.data_ptr(), state.stride(0), min(len(state), len(conv))),
            *(conv.data_ptr(), *conv.stride(), conv.shape[1]),
            *(table.data_ptr(), table.stride(0), table.shape[1], store.tokens_per_slot),
        ]

    def _self_test(self) -> None:
        """Check that a planted NaN is found and kept. This also compiles the kernels."""
        shape, device = self.shape, self.words.device
        state, conv = shape.unpack(torch.zeros(2, shape.bytes, dtype=torch.uint8, device=device))
        state[1, -1, -1, -1] = torch.nan

        def integers(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        store = PlainStore(state, conv, integers([[1]]), 16)
        lengths, starts, accepted = integers([2]), integers([0, 1]), integers([1])
        requests = Requests(1, lengths, starts, accepted, integers([0], torch.int64))
        after = state.new_zeros(1, shape.state[0])
        self.scan_before([store], requests, 0, 0, range(1))
        self.scan_after(store, 0, requests, 0, after)
        before = peaks_of(self.findings[0, :1, layout.STATE_PEAKS :].cpu(), shape.state_dtype)
        kept = shape.unpack(self.kept[:1, 0])[0].flatten(2).sum(2)
        wanted = [[False] * (shape.state[0] - 1) + [True]]
        if any(each.isnan().tolist() != wanted for each in (before, after, kept)):
            raise SelfTestError("The self-test failed: a NaN in a recurrent state was not found.")
        self.findings.zero_()
        self.kept_starts.zero_()


class PlainStore(NamedTuple):
    state: Tensor
    conv: Tensor
    table: Tensor
    tokens_per_slot: int


def peaks_of(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn peaks from `findings` into float32. One that was not scanned stays -1."""
    return values_of(bits, dtype).where(bits >= 0, -1)
