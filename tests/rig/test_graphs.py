import threading

import pytest
import torch

from rig import graph_pool, graphs


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    for name, replacement in graphs.replacements().items():
        monkeypatch.setattr(torch.cuda, name, replacement)


@pytest.fixture
def counting_op():
    """Makes an operator that adds one to a tensor, and counts the runs of its Python body."""
    libraries = []

    def make(namespace):
        runs = []

        def body(tensor):
            runs.append(torch.cuda.is_current_stream_capturing())
            tensor.add_(1)

        library = torch.library.Library(namespace, "FRAGMENT")
        library.define("rig_test_increment(Tensor(a!) tensor) -> ()")
        library.impl("rig_test_increment", body, "CPU")
        libraries.append(library)
        return getattr(torch.ops, namespace).rig_test_increment, runs

    yield make
    for library in libraries:
        library._destroy()


def test_replay_reads_and_writes_the_captured_memory():
    x, graph = torch.ones(2, 2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = (x.T * 2).sum(dim=1)
    x.copy_(torch.tensor([[1.0, 2], [3, 4]]))
    graph.replay()
    assert y.tolist() == [8, 12]
    assert graph.names == ["aten::mul", "aten::sum"]


def test_replay_does_not_follow_a_tensor_to_other_memory():
    x, graph = torch.ones(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
    x.data = torch.zeros(2)
    graph.replay()
    assert y.tolist() == [2, 2]


@pytest.mark.parametrize("is_kept", [False, True])
def test_memory_that_is_freed_during_a_capture_is_used_again(is_kept):
    x, graph = torch.ones(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = x + 1
        seen, first = graph_pool.unowned(first), first if is_kept else None
        second = x + 2
    x.fill_(10)
    graph.replay()
    assert (seen.tolist(), second.tolist()) == ([11 if is_kept else 12] * 2, [12, 12])


def test_the_python_of_an_operator_runs_at_capture_only(counting_op):
    increment, runs = counting_op("rig_test")
    x, graph = torch.zeros(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        increment(x)
    graph.replay()
    assert (x.item(), runs, graph.names) == (2, [True], ["aten::add_"])


def test_an_operator_of_nanprobe_is_one_kernel(counting_op):
    increment, runs = counting_op("nanprobe")
    x, graph = torch.zeros(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        increment(x)
    graph.replay()
    assert (x.item(), runs, graph.names) == (2, [True, False], ["nanprobe::rig_test_increment"])


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.nonzero, bool])
def test_reading_a_value_fails_the_capture(read):
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="waits for the device"), graphs.capture(graphs.Graph()):
        read(x)
    assert not torch.cuda.is_current_stream_capturing()


def test_host_code_may_read_values_and_is_not_recorded():
    x, graph = torch.ones(2), graphs.Graph()
    with graphs.capture(graph):
        total = graphs.as_host_code(lambda: x.sum().item())()
    assert (total, graph.names) == (2, [])


def test_other_threads_are_not_recorded():
    seen = []

    def background():
        seen.extend([torch.cuda.is_current_stream_capturing(), torch.ones(3).sum().item()])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        thread = threading.Thread(target=background)
        thread.start()
        thread.join()
    assert (seen, graph.names) == ([False, 3], [])


def test_capture_goes_through_methods_that_were_wrapped_on_the_class(monkeypatch):
    called = []

    def spy_on(name):
        method = getattr(torch.cuda.CUDAGraph, name)

        def spy(*args, **kwargs):
            called.append(name)
            method(*args, **kwargs)

        monkeypatch.setattr(torch.cuda.CUDAGraph, name, spy)

    spy_on("capture_begin")
    spy_on("capture_end")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        called.append("body")
    assert called == ["capture_begin", "body", "capture_end"]
