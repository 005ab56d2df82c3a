"""Small modules, and ways to trace them."""

import torch
from torch import nn

import nanprobe
from tests.helpers import cli_json


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *given):
        return self.function(*given)


def unreadable_zero(x):
    """Branch on a value, which keeps a call from being run again."""
    return 0 if x.sum().item() else 0.0


def poison(value, row=1):
    return Apply(lambda x: x.index_put((torch.tensor(row), torch.tensor(0)), x.new_tensor(value)))


def trace(tmp_path, model, *inputs, level=None):
    with nanprobe.attach(model, directory=tmp_path, level=level) as tracer:
        for each in inputs:
            model(each)
    incidents = cli_json("list", tmp_path)
    assert [each["path"] for each in incidents] == [str(path) for path in tracer.incidents]
    return incidents


def verdicts(incidents):
    return [(each["origin"]["site"], each["cause"]) for each in incidents]
