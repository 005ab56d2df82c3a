"""Every operation in the table has its wording, its reference and its redaction."""

from dataclasses import replace

import pytest
import torch

from nanprobe.incident import Cause, Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.operations import KINDS, OPERATIONS
from nanprobe.operations.dense import LINEAR
from nanprobe.operations.spec import Kind, Operand
from nanprobe.operations.summary import WORDINGS, summarize
from nanprobe.replay.randomness import with_random_operands
from tests.helpers import GOLDEN, embedded_record

SECRET = 77
every_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def lacks(operation):
    """What the operation still needs. docs/internals/adding-an-operation.md explains each."""
    hooks = operation.replay
    # An index that does not just lay out the batch is the user's data, such as a token id.
    holds_ids = any(
        each.role == Role.INDEX and not each.is_structure for each in operation.operands
    )
    has = {
        "wording": KINDS.get(operation.kind.name) is operation.kind and operation.kind.title,
        "reference": bool(operation.reference) != bool(operation.why_no_reference),
        "redaction": (hooks.redact and hooks.redaction_note) or not holds_ids,
    }
    return [name for name, is_there in has.items() if not is_there]


@every_operation
def test_an_operation_is_complete(operation):
    assert lacks(operation) == []


def test_a_new_operation_with_only_a_description_is_not():
    tokens = Operand("token_ids", Role.INDEX)
    new = replace(LINEAR, name="new", kind=Kind("new", "the new one"), operands=(tokens,))
    assert lacks(new) == ["wording", "reference", "redaction"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_a_sentence_for_every_cause(kind):
    assert WORDINGS.keys() == set(Cause)
    record = embedded_record(GOLDEN / "snapshot.safetensors")
    origin = replace(record.origin, kind=kind, backend="SomeKernel")
    for cause in Cause:
        sentence = summarize(replace(record, origin=origin, cause=cause))
        assert "SomeKernel" in sentence
        assert f"in layer {origin.layer}" in sentence


@every_operation
def test_random_operands_keep_nothing_but_the_layout_of_the_batch(operation):
    tensors = {
        each.name: Saved(torch.full((2, 2), float(SECRET)), each.role)
        for each in operation.operands
    }
    tensors["unlisted"] = Saved(torch.full((2, 2), SECRET), Role.INNER)
    scrambled = with_random_operands(Snapshot(operation.name, tensors=tensors, live_rows=2))
    kept = {name for name, each in scrambled.tensors.items() if (each.tensor == SECRET).any()}
    assert kept <= {each.name for each in operation.operands if each.is_structure}
    assert all(operation.operand(name).role == Role.INDEX for name in kept)
