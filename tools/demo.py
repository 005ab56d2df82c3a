"""The main job from end to end: a server, a planted fault, its report, and the cure."""

import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

import click

from rig import Fault, RigError, Server, checkpoint
from rig.offline import Offline

_LAYER = 1
_SHORT_PROMPT = [5, 6, 7]
_INCIDENT_SECONDS = 120
_SIMULATOR = ["--worker-extension-cls", "ptxsim.in_vllm.Extension"]
_DEFAULTS_ON_CUDA = ("torch.compile took", "Graph capturing finished", "Extended KV cache to")


@click.command()
@click.option("--threshold", default=8192, type=click.IntRange(32, 16_000), show_default=True)
@click.option(
    "--kernels",
    default="torch",
    type=click.Choice(["torch", "triton"]),
    help="triton: the probe as it is compiled for a B200, on a simulator. Use a small threshold.",
)
@click.option("--output", type=click.Path(path_type=Path), help="Default: a new folder in build/.")
def main(threshold: int, kernels: str, output: Path | None) -> None:
    """Serve a small Kimi-shaped model whose prefill kernel fails from KV length THRESHOLD up."""
    if output is None:
        Path("build").mkdir(exist_ok=True)
        output = Path(tempfile.mkdtemp(prefix="demo-", dir="build"))
    incidents = output.absolute() / "incidents"
    click.echo(
        "This is real vLLM on a CPU, with stand-ins for its CUDA kernels and random weights.\n"
        "It serves as it would on a B200 by default: compiled, with CUDA graphs, the extensible "
        "KV cache,\nprefix caching and async scheduling.\n"
        f"The fault is planted: layer {_LAYER}'s FA4 prefill stand-in emits NaN from KV length "
        f"{threshold} up.\nnanprobe is not told so."
    )
    fault = Fault("prefill", layer=_LAYER, min_kv_len=threshold)
    try:
        with Offline(output / "kernels") as rig:
            _serve(output, incidents, fault, kernels)
            click.echo("The server is stopped.")
            _investigate(output, incidents, rig, fault)
        _contain(output, fault, kernels)
    except RigError as error:
        raise click.ClickException(str(error)) from None
    click.echo(
        f"\nThe incidents and the report are in {output}.\n"
        "docs/guide/first-incident.md says how to try the commands on them."
    )


def _investigate(output: Path, incidents: Path, rig: Offline, fault: Fault) -> None:
    def nanprobe(*arguments: object) -> None:
        click.echo(f"$ nanprobe {' '.join(map(str, arguments))}")
        done = rig.run("-m", "nanprobe", *arguments, faults=[fault])
        click.echo(done.stdout, nl=False)
        if done.returncode:
            raise click.ClickException(done.stderr)

    _heading("4. What broke?")
    nanprobe("show", incidents)
    _heading("5. Is the kernel at fault? Replay the snapshot file by itself, on the same stand-in.")
    snapshot = shutil.copy(next(incidents.glob("*/snapshot.safetensors")), output)
    nanprobe("replay", snapshot)
    _heading("6. What is the smallest case that fails?")
    nanprobe("minimize", snapshot, "-o", output / "small.safetensors")
    _heading("7. What does the kernel's maintainer get?")
    nanprobe("report", incidents, "-o", output / "issue.md")
    _run_the_test(output / "issue.md", rig, fault)


def _run_the_test(report: Path, rig: Offline, fault: Fault) -> None:
    text, test = report.read_text(encoding="utf-8"), report.with_name("test_kernel.py")
    if not (inline := re.search(r"(?ms)<<'EOF'\n(.*?)^EOF$", text)):
        raise click.ClickException(f"{report} holds no test.")
    test.write_text(inline[1], encoding="utf-8")
    click.echo(f"Its title: {text.splitlines()[0].removeprefix('# ')}")
    click.echo("It holds a test, which runs here without vLLM, on FlashAttention's stand-in.")
    for faults, when in (([fault], "With the fault"), ([], "With the fault taken out")):
        click.echo(f"{when}:\n$ python {test}")
        done = rig.run(test, faults=faults, upstream=True)
        click.echo(done.stdout, nl=False)
        if done.returncode != len(faults):
            raise click.ClickException(f"It exited with {done.returncode}.\n{done.stderr}")


def _serve(output: Path, incidents: Path, fault: Fault, kernels: str) -> None:
    _heading("1. NANPROBE=1 vllm serve")
    checkpoint("nvfp4", output / "model")
    server = _server(output, "server", fault, kernels, NANPROBE_DIR=str(incidents))
    with server, ThreadPoolExecutor(1) as background:
        for text in _DEFAULTS_ON_CUDA:
            _log_line(server, text)
        _log_line(server, "nanprobe: tracing is on")

        _heading("2. A short request")
        _request(server, "short", _SHORT_PROMPT, 4, HTTPStatus.OK)
        if any(incidents.glob("*-step*")):
            raise click.ClickException("The short request left an incident.")
        click.echo("It left no incident.")

        prompt = _long_prompt(fault)
        _heading(f"3. A request of {len(prompt)} tokens, while another is being answered")
        other = background.submit(_request, server, "bystander", _SHORT_PROMPT, 12, HTTPStatus.OK)
        time.sleep(0.2)
        _request(server, "long", prompt, 4, HTTPStatus.BAD_REQUEST)
        other.result()
        _log_line(server, "Next: nanprobe show")


def _contain(output: Path, fault: Fault, kernels: str) -> None:
    _heading("8. The same fault again, with NANPROBE_CONTAIN=retry")
    prompt, incidents = _long_prompt(fault), output.absolute() / "contained" / "incidents"
    env = {"NANPROBE_DIR": str(incidents), "NANPROBE_CONTAIN": "retry"}
    with _server(output, "contained", fault, kernels, **env) as server:
        _log_line(server, "nanprobe: containment is on")
        click.echo("While the kernel fails every time, the client gets an error, and no bad token.")
        _request(server, "steady", prompt, 4, HTTPStatus.INTERNAL_SERVER_ERROR)
        _log_line(server, "failed cmpl-steady")

        click.echo("If it fails only once, the request is computed again.")
        server.plant(replace(fault, times=1))
        _request(server, "passing", prompt, 4, HTTPStatus.OK)
        _log_line(server, "retried cmpl-passing")
        click.echo("With the fault taken out, the server gives this reply.")
        server.plant()
        _request(server, "healthy", prompt, 4, HTTPStatus.OK)


def _long_prompt(fault: Fault) -> list[int]:
    length = fault.min_kv_len + fault.min_kv_len // 75  # past the threshold, and not at it
    return [3 + place * place % 499 for place in range(length)]


def _server(output: Path, name: str, fault: Fault, kernels: str, **env: str) -> Server:
    step_tokens = len(_long_prompt(fault)) + 16
    return Server(
        output / "model",
        output / name,
        mode="full",
        env={"NANPROBE": "1", "NANPROBE_KERNELS": kernels, **env},
        faults=[fault],
        args=["--max-num-batched-tokens", str(step_tokens), *_SIMULATOR * (kernels == "triton")],
        cache=output / "cache",
        progress=_Progress(),
    )


def _request(server: Server, name: str, prompt: list[int], tokens: int, expected: int) -> None:
    status, reply = server.complete(prompt, request_id=name, logprobs=1, max_tokens=tokens)
    text = reply["choices"][0]["text"] if status == HTTPStatus.OK else reply["error"]["message"]
    click.echo(f"{name}: HTTP {status} {text!r}")
    if status != expected:
        raise click.ClickException(f"HTTP {expected} was expected.")


def _log_line(server: Server, text: str) -> None:
    deadline = time.monotonic() + _INCIDENT_SECONDS
    while not (lines := [line for line in server.log.splitlines() if text in line]):
        if time.monotonic() > deadline:
            raise click.ClickException(f"The server never logged {text!r}:\n{server.log[-4000:]}")
        time.sleep(0.1)
    click.echo(f"server log: {lines[0].partition('] ')[2]}")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


class _Progress:
    """A line every ten seconds."""

    def __init__(self) -> None:
        self._next = 0.0

    def __call__(self, seconds: float) -> None:
        if seconds >= self._next:
            self._next += 10
            click.echo(f"Starting on 127.0.0.1, {seconds:.0f} s so far; it takes a minute or two.")


if __name__ == "__main__":
    main()
