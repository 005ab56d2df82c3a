"""Who is spoilt, by ledgers that real probes wrote. The engine's tests have the common cases."""

import numpy as np
import torch

from nanprobe.device import layout
from nanprobe.device.ledger import Buffers
from nanprobe.operations.dense import LOGITS, MODULE
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.verdicts import Blame, Damage, find_damage
from tests.tracer.late_device import OPERANDS, LateModel

ROWS = 3  # of each request, in the layers and in the logits


def damage(requests, layers=(), logits=(), sampled=ROWS):
    """`layers` has a list of bad rows for each layer, and `logits` has that site's."""
    starts, lengths = np.arange(requests + 1) * ROWS, np.full(requests, ROWS)
    names, rows = list(map(str, range(requests))), requests * ROWS
    batch = StepBatch(names, lengths, lengths, lengths < 0, rows, [starts] * layout.SPACES)
    sites = [Site(f"layers.{n}", MODULE, "", operands=OPERANDS) for n in range(len(layers))]
    sites.append(Site("logits", LOGITS, "", space=layout.LOGITS))
    buffers = Buffers(torch.device("cpu"), "torch", len(sites), [rows] * layout.SPACES, 1 << 20)
    buffers.begin(1, 0, batch.live_rows())
    for index, (site, bad) in enumerate(zip(sites, [*layers, logits], strict=True)):
        output = torch.ones(rows, 8)
        output[list(bad), 0] = torch.inf
        site.bind(index, buffers)
        site.probe({"output": output})
    return find_damage(buffers.ledger.numpy(), batch, [[0] * sampled] * requests, ())


def test_the_first_bad_token_may_go_bad_in_a_later_layer():
    assert damage(3, layers=[[5], [4, 5]], logits=[5]) == {1: Damage(Blame.FAULT, 1)}


def test_bad_logits_count_only_if_a_token_was_drawn_from_them():
    assert damage(2, logits=[1, 5], sampled=2) == {0: Damage(Blame.FAULT, None)}
    assert damage(2, logits=[0, 3], sampled=0) == {}


def test_once_the_ledger_is_full_nobody_passes_for_sound():
    count = layout.MAX_HITS + 1
    found = damage(count, layers=[[ROWS * place] for place in range(count)])
    assert [found[place].blame for place in range(count)] == [
        *[Blame.FAULT] * layout.MAX_HITS,
        Blame.UNSURE,
    ]


def test_the_engines_stream_waits_for_the_ledger(tmp_path, monkeypatch):
    """On a device that runs behind the host, and in a step that goes on afterwards."""
    model, waited = LateModel(tmp_path, monkeypatch), []
    tracer, spare = model.tracer, model.tracer.ledger_copies(1)

    def send_midway(bad_rows, skip, forward=model.forward):
        forward(bad_rows, skip)
        pages.append(tracer.send_ledger_before("the engine's stream", spare))

    pages, model.forward = [], send_midway
    monkeypatch.setattr(
        "tests.tracer.late_device.LateEvent.wait", lambda *call: waited.append(call), raising=False
    )
    model.step(["a"], {1: ["a"]})
    model.step(["a"])
    assert [(event.done, stream) for event, stream in waited] == [
        (False, "the engine's stream")
    ] * 2
    model.run()
    assert [event.done for event, _ in waited] == [True, True]
    assert [bool(page[layout.LAST_HIT]) for page in pages] == [True, False]
    tracer.close(10)
