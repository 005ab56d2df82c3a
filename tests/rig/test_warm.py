"""A forked process must find what one that was started afresh would."""

import json

import pytest

from rig import environment, warm

pytestmark = pytest.mark.engine

REPORT = """
import json, os, sys
own = [name for name in sys.modules if name.partition(".")[0] in ("vllm", "rig", "nanprobe")]
may_fork = not sys.modules["torch"].cuda._is_in_bad_fork()  # or vLLM would spawn its workers
facts = sys.argv[1:], os.environ.get("VLLM_GIVEN"), os.getpgid(0), own, may_fork
print(json.dumps([*facts, os.getppid()]))
"""


def forked(folder, **variables):
    (folder / "report.py").write_text(REPORT)
    variables = {environment.GPU: "B200", environment.WARM: "0", **variables}
    env = environment.child_environment(folder, None, variables | {"PYTHONPATH": str(folder)})
    env.pop("COVERAGE_PROCESS_START", None)
    with (folder / "log").open("wb") as log:
        if (process := warm.fork(["report", "word"], env, [log.fileno()])) is None:
            return None
    process.wait(60)
    return process.pid, json.loads((folder / "log").read_text())


def test_forks_share_a_parent_and_its_libraries_but_no_variables(tmp_path):
    first, (*facts, parent) = forked(tmp_path, VLLM_GIVEN="1")
    assert facts == [["word"], "1", first, [], True]
    second, facts = forked(tmp_path)
    assert facts == [["word"], None, second, [], True, parent]


@pytest.mark.parametrize("variables", [{environment.WARM: ""}, {"PYTHONHASHSEED": "nonsense"}])
def test_without_a_parent_nothing_is_forked(tmp_path, variables):
    assert forked(tmp_path, **variables) is None
