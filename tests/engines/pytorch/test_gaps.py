"""Whatever a model returns, and however it is called, it is scanned or said not to be."""

import dataclasses
import threading
import types

import pytest
import torch
from torch import nn

import nanprobe
from tests.engines.pytorch.toys import Apply, trace, verdicts
from tests.helpers import cli_json, evidence

Slotted = dataclasses.make_dataclass("Slotted", ["y"], slots=True)
PACKS = {
    "slots": Slotted,
    "object": lambda y: types.SimpleNamespace(y=y),
    "masks": lambda y: {"pred_masks": y},
    "loss": lambda y: {"logits": y.nan_to_num(), "loss": y.sum()},
    "late": lambda y: [*[y.nan_to_num()] * 9, y],
    "complex": lambda y: torch.complex(y, y),
    "sparse": lambda y: y.to_sparse(),
    "jagged": lambda y: torch.nested.as_nested_tensor(list(y), layout=torch.jagged),
    "float8": lambda y: y.to(torch.float8_e4m3fn),
    "numpy": lambda y: y.numpy(),
    "number": lambda y: y.sum().item(),
}


@pytest.mark.parametrize("level", ["standard", "deep"])
@pytest.mark.parametrize("name", PACKS)
def test_a_nan_is_found_in_any_kind_of_result(tmp_path, caplog, name, level):
    model = Apply(lambda x: PACKS[name](x / x))
    [incident] = trace(tmp_path, model, torch.ones(3, 4), torch.zeros(3, 4), level=level)
    assert (verdicts([incident]), incident["step"]) == ([("Apply", "computed")], 2)
    assert ("failed" in caplog.text, incident["unwatched"]) == (False, [])


def test_a_result_that_cannot_be_scanned_is_listed(tmp_path, caplog):
    model = nn.Sequential(Apply(lambda x: {"rows": (row for row in x)}))
    assert trace(tmp_path, model, torch.ones(3, 4)) == []
    assert "not watching the result['rows'] of 0: its type, generator, cannot be" in caplog.text


def test_a_model_under_vmap_runs_and_is_listed(tmp_path, caplog):
    model = nn.Linear(4, 4)
    with nanprobe.attach(model, tmp_path):
        assert torch.vmap(model)(torch.ones(2, 3, 4)).shape == (2, 3, 4)
    assert ("not watching forwards under torch.func" in caplog.text, "failed" in caplog.text) == (
        True,
        False,
    )


def stack():
    model = Apply(lambda x: model.layers[1](model.layers[0](x) + 1))
    model.layers = nn.ModuleList(
        nn.Sequential(nn.Linear(4, 4), each) for each in (Apply(torch.sqrt), nn.Tanh())
    )
    return model


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model._orig_mod])
def test_a_model_that_was_compiled_and_run_before(tmp_path, wrap):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        stack(), backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    x = torch.randn(8, 4)
    with torch.no_grad():
        compiled(x)
        with nanprobe.attach(wrap(compiled), tmp_path):
            compiled(x)
        count = len(graphs)
        compiled(x)
    [incident] = cli_json("list", tmp_path)
    assert (verdicts([incident]), incident["unwatched"]) == ([("layers.0.1", "computed")], [])
    assert len(graphs) == count  # the first graph serves again


@pytest.mark.parametrize("which", [0, 1])
def test_a_model_with_one_compiled_layer_has_one_incident(tmp_path, which):
    torch.compiler.reset()
    model = stack()
    model.layers[which].compile(backend="aot_eager")
    with torch.no_grad():
        assert verdicts(trace(tmp_path, model, torch.randn(8, 4))) == [("layers.0.1", "computed")]


def test_an_eager_model_in_a_process_that_has_compiled_something_else(tmp_path):
    torch.compile(torch.neg, backend="eager")(torch.ones(1))
    [incident] = trace(tmp_path, stack(), torch.randn(8, 4))
    assert verdicts([incident]) == [("layers.0.1", "computed")]
    assert "aten.sqrt" in evidence(incident)


def test_a_model_that_is_compiled_inside_the_block(tmp_path):
    torch.compiler.reset()
    model, x = stack(), torch.randn(8, 4)
    with torch.no_grad(), nanprobe.attach(model, tmp_path):
        model(x[:0])
        torch.compile(model, backend="eager")(x)
    assert verdicts(cli_json("list", tmp_path)) == [("layers.0.1", "computed")]


def test_a_direct_call_of_forward(tmp_path):
    model = stack()
    with nanprobe.attach(model, tmp_path):
        model.forward(torch.randn(8, 4))
    [incident] = cli_json("list", tmp_path)
    assert verdicts([incident]) == [("layers.0.1", "computed")]
    assert [each["site"] for each in incident["unwatched"]] == ["the code of Apply.forward"]


def test_another_method_that_calls_the_models_parts_is_listed(tmp_path, caplog):
    class Coder(nn.Sequential):
        def forward(self, x):
            return x

        def encode(self, x):
            return self[0](x) * torch.nan

    model = Coder(nn.Linear(4, 4))
    with nanprobe.attach(model, tmp_path):
        model.encode(torch.ones(2, 4))
    assert "not watching the code of Coder.encode" in caplog.text


def test_a_model_that_calls_itself(tmp_path):
    model = Apply(lambda x: x if len(x) == 1 else (model(x[1:]) - len(x) + 1).sqrt())
    [incident] = trace(tmp_path, model, torch.ones(3, 4), level="deep")
    assert (incident["step"], incident["cause"]) == (1, "computed")


def test_layers_that_are_dictionaries_of_blocks(tmp_path):
    model = Apply(lambda x: model.layers[0]["block"](x).tanh())
    block = nn.Sequential(nn.Identity(), Apply(lambda x: x * 6e4))
    model.layers = nn.ModuleList([nn.ModuleDict({"block": block})])
    found = trace(tmp_path, model, torch.full((1, 4), 9.0).half())
    assert verdicts(found) == [("layers.0.block.1", "overflow")]


def test_a_module_that_made_a_mask_can_still_overflow(tmp_path, caplog):
    model = nn.Sequential(Apply(lambda x: (x * -4).masked_fill(x == 0, -torch.inf)), nn.Identity())
    given = [torch.tensor([[value, 1]]).half() for value in (0.0, 0.0, 3e4)]
    [incident] = trace(tmp_path, model, *given)
    assert (verdicts([incident]), incident["step"]) == ([("0", "overflow")], 3)
    assert "not watching" not in caplog.text


def test_a_result_that_refers_to_itself(tmp_path, caplog):
    def linked(x):
        nodes = [types.SimpleNamespace() for _ in range(40)]
        for each in nodes:
            each.others = nodes
        nodes[-1].y = x / x
        return nodes[0]

    assert len(trace(tmp_path, Apply(linked), torch.ones(1), torch.zeros(1), level="deep")) == 1
    assert "not watching" not in caplog.text


def test_a_block_in_which_no_hook_ran_says_so(tmp_path, caplog):
    model = Apply(torch.sqrt)
    with nanprobe.attach(model, tmp_path):
        model.forward(-torch.ones(2))
    assert "no forward was seen" in caplog.text


def test_torchscript_is_listed_inside_a_model_and_refused_as_one(tmp_path):
    scripted = torch.jit.trace(Apply(torch.sqrt), torch.ones(2))
    [incident] = trace(tmp_path, nn.Sequential(scripted), -torch.ones(2, 4))
    assert [each["site"] for each in incident["unwatched"]] == ["0"]
    with pytest.raises(nanprobe.NanprobeError, match="TorchScript module takes no hooks"):
        nanprobe.attach(scripted, tmp_path)


def test_a_forward_that_overlaps_with_another_threads_is_listed(tmp_path, caplog):
    def forward(x):
        if len(x) == 2:
            (other := threading.Thread(target=model, args=[torch.ones(1, 4)])).start()
            other.join()
        return x.sqrt()

    model = nn.Sequential(Apply(forward))
    [incident] = trace(tmp_path, model, -torch.ones(2, 4))
    assert [each["site"] for each in incident["unwatched"]] == ["some forwards"]
