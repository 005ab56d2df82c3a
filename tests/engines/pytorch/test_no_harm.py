"""Inside the block, a model can be saved, copied, exported and forked as if it were untraced."""

import copy
import io
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import nanprobe
from tests.engines.pytorch.architectures import PADDED, build
from tests.engines.pytorch.toys import Apply
from tests.helpers import run_python


def users_hook(*_):
    pass


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def make():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.GRU(4, 4))
    model[0].register_forward_hook(users_hook)
    return model


def contents(model):
    return [
        (sorted(vars(each)), [*each._forward_hooks.values()], len(each._forward_pre_hooks))
        for each in model.modules()
    ]


@pytest.mark.parametrize("clone", [saved, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_nothing_of_nanprobes(tmp_path, clone):
    model = make()
    expected, original = contents(clone(model)), contents(model)
    with nanprobe.attach(model, tmp_path) as tracer, nanprobe.attach(model, tmp_path / "again"):
        model(torch.ones(3, 4))
        twin = clone(model)
        assert contents(twin) == expected
        twin(torch.full((3, 4), math.nan))
        assert tracer.incidents == []
        model(torch.full((3, 4), math.nan))
        assert len(tracer.incidents) == 1
    assert contents(model) == original


def test_two_tracers_may_close_in_either_order(tmp_path):
    original = contents(model := make())
    for tracer in [nanprobe.attach(model, tmp_path) for _ in range(2)]:
        tracer.close()
    assert contents(model) == original


def test_a_model_can_be_scripted_and_is_still_watched(tmp_path):
    model, x = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), torch.ones(2, 4)
    with nanprobe.attach(model, tmp_path) as tracer:
        assert torch.equal(torch.jit.script(model)(x), model(x))
        model(x * math.nan)
    assert len(tracer.incidents) == 1


def test_a_pickle_has_the_same_bytes(tmp_path):
    model = make()
    expected = pickle.dumps(model)
    with nanprobe.attach(model, tmp_path):
        assert pickle.dumps(model) == expected


def test_a_module_that_copies_itself_and_a_data_parallel_replica(tmp_path):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    expected = contents(copy.deepcopy(model))
    with nanprobe.attach(model, tmp_path):
        assert contents(copy.deepcopy(model)) == expected
        replica = model._replicate_for_data_parallel()
    assert (replica._forward_hooks, "forward" in vars(replica)) == ({}, False)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_no_probe(tmp_path, strict, caplog):
    model, given = make()[:1], (torch.ones(2, 4),)
    expected = torch.export.export(model, given, strict=strict)
    with nanprobe.attach(model, tmp_path, "deep"):
        model(*given)
        exported = torch.export.export(model, given, strict=strict)
    assert (str(exported.graph), exported.constants) == (str(expected.graph), {})
    assert "nanprobe" not in caplog.text


def test_ctrl_c_leaves_no_dispatch_mode_behind(tmp_path):
    def interrupted(_):
        raise KeyboardInterrupt

    model = nn.Sequential(Apply(interrupted))
    with pytest.raises(KeyboardInterrupt), nanprobe.attach(model, tmp_path, "deep"):
        model(torch.ones(1))
    assert _get_current_dispatch_mode_stack() == []


def test_a_layers_old_keys_and_activations_are_let_go_before_the_next_layer(tmp_path):
    model, alive = build(), []
    with torch.no_grad(), nanprobe.attach(model, tmp_path):
        cache = model(**PADDED, use_cache=True).past_key_values
        old = [weakref.ref(cache.layers[0].keys)]
        first, second = (each.mlp for each in model.model.layers[:2])
        first.up_proj.register_forward_hook(lambda *call: old.append(weakref.ref(call[2])))
        second.register_forward_hook(lambda *_: alive.extend(each() is not None for each in old))
        model(torch.tensor([[3], [4]]), cache=cache)
    assert alive == [False, False]


@pytest.mark.slow
def test_a_forked_child_says_that_it_is_not_watched_and_never_waits(tmp_path):
    code = """
import os, signal, nanprobe, torch
torch.set_num_threads(1)
model = torch.nn.Linear(4, 4)
with nanprobe.attach(model, sys.argv[1]) as tracer:
    model(torch.ones(2, 4))
    if not (child := os.fork()):
        signal.alarm(20)
        model(torch.full((2, 4), torch.nan))
        tracer.incidents
        tracer.close()
        with nanprobe.attach(model, sys.argv[1]) as own:
            model(torch.full((2, 4), torch.nan))
        os._exit(len(own.incidents))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    done = run_python(code, tmp_path)
    assert done.stdout == "1\n", done.stderr
    assert "not watching this forked process" in done.stderr
