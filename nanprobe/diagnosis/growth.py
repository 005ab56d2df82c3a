"""The magnitudes that led up to a fault."""

from nanprobe.diagnosis.finding import Peak, Sighting

_SHOWN = 6
_FAST = 2  # a factor for each layer
_FP16_MAX = 65504


def lead_up(sighting: Sighting) -> list[str]:
    if not (peaks := sighting.peaks[-_SHOWN:]):
        return []
    return [f"Peak magnitudes before it: {', '.join(map(_labelled, peaks))}."]


def passed_limit(sighting: Sighting) -> str | None:
    """An overflow in the residual stream lies between sites. Only its approach can be seen."""
    # The blocks whose outputs are added to the stream. FP8 is scaled to fill its range.
    added = [
        each
        for each in sighting.peaks
        if each.kind in ("moe", "module") and each.value > 0 and each.limit >= _FP16_MAX
    ]
    if not added:
        return None
    last, top = added[-1], max(each.value for each in added)
    factor = last.value / added[-2].value if len(added) > 1 else 1
    if factor >= _FAST and last.value * factor > last.limit:
        seen = f"Outputs grew {factor:.2g}-fold to {last.value:.5g}, and once more would pass"
    elif top * 2 > last.limit:
        seen = f"Outputs reached {top:.5g}, over half of"
    else:
        return None
    return f"{seen} the dtype's limit of {last.limit:.5g}. The overflow is inferred from that."


def _labelled(peak: Peak) -> str:
    name = peak.site if peak.layer is None else f"layer {peak.layer} {peak.site.rpartition('.')[2]}"
    return f"{peak.value:.3g} at {name}"
