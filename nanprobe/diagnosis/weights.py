"""Looks for a weight or scale that explains the fault."""

import torch

from nanprobe.diagnosis.damage import describe
from nanprobe.incident.snapshot import Snapshot


def bad_weights(snapshot: Snapshot) -> list[str]:
    found = (
        describe(snapshot, name, torch.arange(len(saved.tensor)))
        for name, saved in snapshot.with_role("weight").items()
    )
    return [f"The parameter {sentence}" for sentence in found if sentence]
