"""Reads the graphs and the code that vLLM's compiler left in a cache folder."""

import ast
import re

_PROBE = "torch.ops.nanprobe.watch.default"


def traced_graphs(cache):
    """Dynamo's graphs that hold a probe."""
    texts = (path.read_text() for path in cache.rglob("computation_graph.py"))
    return [text for text in texts if _PROBE in text]


def probed_producers(graph):
    """For each tensor that a probe reads, the call that made it. Views are looked through."""
    made, producers = {}, []
    for line in graph.splitlines():
        if not (match := re.match(r"\s+(\w+)(?:: \"[^\"]*\")? = (.*?)(?:;  .*)?$", line)):
            continue
        name, expression = match.groups()
        alias = re.match(r"(\w+)(?:\[|\.view\(|\.reshape\(|\.contiguous\()", expression)
        made[name] = made.get(alias[1], expression) if alias else expression
        if expression.startswith(_PROBE):
            producers += [
                made[each.id] for each in ast.parse(expression).body[0].value.args[2].elts
            ]
    return producers


def inductor_probe_buffers(cache):
    """The ledger and arena arguments of each probe call in Inductor's output."""
    texts = (path.read_text() for path in cache.glob("**/inductor_cache/*/*.py"))
    pattern = rf"^\s+{re.escape(_PROBE)}\((\w+), (\w+),"
    return [pair for text in texts for pair in re.findall(pattern, text, re.MULTILINE)]
