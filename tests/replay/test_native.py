"""`nanprobe replay` on the rig's kernels, each bound to the real function's signature."""

import dataclasses
import json
import signal

import pytest

from nanprobe.engines.vllm.profile import PROFILE
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.operations import OPERATIONS
from rig import Fault
from tests.helpers import embedded_record
from tests.replay import cases, offline
from tests.replay.cases import PREFILL, in_decode, in_flash_attn

pytestmark = pytest.mark.slow
BROKEN = Fault("prefill", min_kv_len=12)
ONLY_FA4 = in_flash_attn("if given['fa_version'] == 4: result[-1] = torch.nan")


def printed(done):
    """What a prelude wrote in the first call of the kernel."""
    return json.loads(next(line for line in done.stderr.splitlines() if line.startswith("[")))


@pytest.mark.parametrize("backend", ["FA2", "FA3", "TRTLLM_RAGGED"])
def test_every_prefill_kernel_computes_what_the_reference_does(backend):
    assert offline.kernel_agrees(PREFILL, "--backend", backend)


@pytest.mark.parametrize(
    ("recorded", "other", "requests", "options"),
    [
        ("FLASHINFER_MLA", "TRITON_MLA", [(1, 70), (1, 5)], {"fp8": True, "padding": 2}),
        ("TRITON_MLA", "FLASHINFER_MLA", [(3, 9), (3, 40)], {"padding": 3}),
        ("TRITON_ATTN", "FLASH_ATTN", [(1, 70), (7, 40)], {"padding": 1}),
    ],
)
def test_every_paged_kernel_does_too(tmp_path, recorded, other, requests, options):
    path = cases.paged(tmp_path, recorded, requests, **options)
    assert offline.kernel_agrees(path, "--backend", other)


def test_operands_keep_their_strides_and_alignment():
    report = "print([[*given[n].stride(), given[n].data_ptr() % 256] for n in 'qkv'])"
    done = offline.command("replay", PREFILL, "--json", prelude=in_flash_attn(report))
    assert printed(done) == [[768, 192, 1, 128], [768, 192, 1, 128], [1024, 256, 1, 128]]
    assert json.loads(done.stdout)["native"] == "not_reproduced"  # whatever a kernel prints


def test_a_partial_snapshot_runs_at_the_calls_full_size(tmp_path):
    def one_head_of_one_request(snapshot):
        for name in ("output", "q", "k", "v"):
            saved = snapshot.tensors[name]
            kept = saved.tensor[3:, :1].contiguous()
            snapshot.tensors[name] = dataclasses.replace(saved, tensor=kept, first_row=3, head=0)

    path = cases.edited_prefill(tmp_path, one_head_of_one_request)
    report = in_flash_attn("print([*given['v'].shape, *given['v'].stride()])")
    assert printed(offline.command("replay", path, prelude=report)) == [23, 4, 128, 1024, 256, 1]
    assert offline.kernel_agrees(path)
    result = offline.replay(path, BROKEN)
    assert result["native"] == "reproduced"
    assert "Zeros stand for rows" in result["native_details"]["notes"][0]


def test_blocks_that_lie_beyond_the_devices_memory_move_down_and_say_so(tmp_path):
    path = cases.paged(tmp_path, "FLASHINFER_MLA", [(1, 40)], first_block=1_000_000)
    result = offline.replay(path, Fault("decode"))
    assert result["native"] == "reproduced"
    assert "moved to low ids, since their own need 34.3 GiB" in result["native_details"]["notes"][0]


def test_pages_that_were_not_kept_hold_zeros_and_not_what_the_memory_held(tmp_path):
    path = cases.paged(tmp_path, "FLASHINFER_MLA", [(1, 40)], first_block=9)
    dirty = "import torch; torch.use_deterministic_algorithms(True)\n"  # torch.empty gives NaN
    reads_a_wrong_page = in_decode("result += given['kv_cache'][1:9].sum()")
    assert offline.replay(path, prelude=dirty + reads_a_wrong_page)["native"] == "not_reproduced"


def test_another_backend_gives_the_flag_only_if_it_passes():
    options = ["--backend", "trtllm_ragged"]
    avoided = offline.replay(PREFILL, options=options, prelude=ONLY_FA4)
    assert (avoided["native"], avoided["backend"]["verdict"]) == ("reproduced", "not_reproduced")
    assert "--attention-config.mla_prefill_backend TRTLLM_RAGGED avoids" in avoided["conclusion"]
    shared = offline.replay(PREFILL, BROKEN, options=options)["conclusion"]
    assert "TRTLLM_RAGGED fails on them too" in shared
    assert "--attention" not in shared


def test_vllm_parses_every_flag_into_the_backend_that_it_stands_for():
    code = """
import sys
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum
parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
for flag in sys.argv[1:]:
    given = parser.parse_args(flag.split())
    config = given.attention_config
    if given.attention_backend:
        print("means", AttentionBackendEnum[given.attention_backend].name)
    elif config.mla_prefill_backend.name == "FLASH_ATTN":
        print("means", f"FA{config.flash_attn_version}")
    else:
        print("means", config.mla_prefill_backend.name)
"""
    flags = PROFILE.kernel_flags
    assert flags.keys() <= {each.name for op in OPERATIONS.values() for each in op.replay.kernels}
    done = offline.shared().run("-c", code, *flags.values())
    meant = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("means")]
    assert meant == list(flags), done.stderr


def test_check_gives_the_statuses_of_git_bisect():
    def status(*options, **how):
        return offline.command("replay", PREFILL, "--check", *options, **how).returncode

    assert (status(faults=[BROKEN]), status()) == (1, 0)
    assert status("--backend", "FA2", prelude=ONLY_FA4) == 0
    assert status(prelude="import sys; sys.modules['vllm.vllm_flash_attn'] = None") == 125


def test_a_crash_is_no_pass(tmp_path):
    raises = in_flash_attn("raise RuntimeError('CUDA error: an illegal memory access')")
    done = offline.command("replay", PREFILL, "--check", "--json", prelude=raises)
    result = json.loads(done.stdout)
    assert (done.returncode, result["native"]) == (125, "unavailable")
    assert "neither passed nor failed: FA4 raised RuntimeError: CUDA error" in result["conclusion"]
    killed = in_flash_attn("import os; os.kill(os.getpid(), 9)")
    done = offline.command("replay", PREFILL, "--script", tmp_path / "s.py", prelude=killed)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "")
    assert (tmp_path / "s.py").exists()


def test_an_output_that_the_kernel_leaves_unwritten_fails():
    idle = "import vllm.vllm_flash_attn as m; m.flash_attn_varlen_func = lambda out, **_: out"
    assert offline.replay(PREFILL, prelude=idle)["native"] == "reproduced"


def test_a_gpu_that_a_server_fills_is_left_alone():
    result = offline.replay(
        PREFILL, prelude="import torch; torch.cpu.mem_get_info = lambda: (1, 9)"
    )
    assert "could hurt a server" in result["native_reason"]


def test_a_block_table_that_points_outside_the_cache_is_not_followed(tmp_path):
    path = cases.paged(tmp_path, "FLASHINFER_MLA", [(1, 40)])
    snapshot = read_snapshot(path)
    snapshot.tensors["block_table"].tensor[0, 1] = 77
    result = offline.replay(cases.save(tmp_path, snapshot, embedded_record(path)))
    assert "points outside the cache" in result["native_reason"]


def test_another_release_is_named_and_its_scales_are_used(tmp_path):
    path = cases.paged(tmp_path, "FLASHINFER_MLA", [(1, 40)], fp8=True)
    assert offline.replay(path)["versions_differ"] == []
    snapshot = read_snapshot(path)
    snapshot.scalars.update(bmm1_scale=0.25, bmm2_scale=3.0)  # not as today's vLLM folds them
    environment = {"versions": {"vllm": "0.18.1"}}
    path = cases.save(tmp_path, snapshot, embedded_record(path), environment=environment)
    report = in_decode("print([given['bmm1_scale'], given['bmm2_scale']])")
    done = offline.command("replay", path, prelude=report)
    assert printed(done) == [0.25, 3.0]
    assert "The versions differ: vllm was 0.18.1 on the server and is 0.35.0 here." in done.stdout


def test_finite_incidents_fail_by_disagreeing_with_the_reference(tmp_path):
    def garble(snapshot):
        snapshot.tensors["output"].tensor[22] = 3

    garbage = Fault("prefill", min_kv_len=12, value=3)
    path = cases.edited_prefill(tmp_path, garble, cause="mismatch")
    result = offline.replay(path, garbage)
    assert result["native"] == "reproduced"
    assert "is finite, but disagrees with the reference" in result["conclusion"]
    assert offline.replay(path)["native"] == "not_reproduced"
    assert [offline.script_status(path, tmp_path, *each) for each in ([garbage], [])] == [1, 0]
    small = offline.command_json("minimize", path, "-o", tmp_path / "small", faults=[garbage])
    assert small["kv_len"] == 12


def test_a_call_captured_on_request_blames_nobody(tmp_path):
    def healthy(snapshot):
        return dataclasses.replace(snapshot, live_rows=22, bad_rows=[])

    path = cases.edited_prefill(tmp_path, healthy, cause="manual")
    result = offline.replay(path)
    assert (result["native"], result["what_if"]) == ("not_reproduced", [])
    assert "captured on request" in result["conclusion"]
    assert "and agrees with the reference" in result["conclusion"]
    assert "fault" not in result["conclusion"]
    assert offline.replay(path, Fault("prefill", value=3))["native"] == "reproduced"
