"""The scans of recurrent state, in plain PyTorch. It mirrors kernels/states.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from nanprobe.device import layout
from nanprobe.numerics.formats import as_integers, magnitudes

if TYPE_CHECKING:
    from nanprobe.device.states import Requests, StateSurvey, Store


def scan_states_before(
    survey: StateSurvey,
    stores: Sequence[Store],
    requests: Requests,
    first: int,
    kept_layer: int,
    kept: range,
) -> None:
    lengths, starts = requests.seq_lens.numpy(), requests.query_starts.numpy()
    accepted = requests.accepted.numpy()[requests.accepted_at.numpy()]
    history = survey.shape.conv[0]
    for layer, store in enumerate(stores):
        findings, kept_starts = survey.findings.numpy()[layer], survey.kept_starts.numpy()[layer]
        own = kept if layer == kept_layer else range(0)
        kept_starts[:] = [min(max(at - own.start, 0), len(own)) for at in range(len(kept_starts))]
        findings[:, [layout.STATE_SLOT, layout.SCANNED_AT]] = 0
        for request, row in enumerate(findings[: requests.total]):
            column = max(lengths[request] - 1, 0) // store.tokens_per_slot
            row[layout.STATE_SLOT] = home = _slot(store, request, column, requests)
            if request < first:
                continue
            row[layout.SCANNED_AT], row[layout.CONV_PEAK :] = lengths[request], -1
            if lengths[request] <= starts[request + 1] - starts[request]:
                continue
            skipped = max(accepted[request] - 1, 0)
            if slot := _slot(store, request, column + skipped, requests):
                row[layout.STATE_PEAKS :] = _peaks(store.state[slot]).numpy()
                if request in own:
                    survey.kept_state[request - own.start] = as_integers(store.state[slot])
            if home and skipped + history <= store.conv.shape[1]:
                conv = store.conv[home, skipped : skipped + history]
                row[layout.CONV_PEAK] = _peaks(conv[None]).numpy()[0]
                if request in own:
                    survey.kept_conv[request - own.start] = as_integers(conv)


def scan_states_after(
    survey: StateSurvey, store: Store, layer: int, requests: Requests, first: int, peaks: Tensor
) -> None:
    slots = survey.findings.numpy()[layer, :, layout.STATE_SLOT]
    for request in range(first, requests.total):
        row = requests.query_starts.numpy()[request + 1] - 1
        if slots[request] and 0 <= row < len(peaks):
            peaks[row] = _peaks(store.state[slots[request]])


def _slot(store: Store, request: int, column: int, requests: Requests) -> int:
    """Look a slot up, or give 0, the null slot, for one that cannot be read."""
    table = store.table.numpy()
    slot = int(table[request, column]) if column < table.shape[1] else 0
    return slot if 0 < slot < min(len(store.state), requests.mapped_slots) else 0


def _peaks(heads: Tensor) -> Tensor:
    return magnitudes(heads).flatten(1).amax(1)
