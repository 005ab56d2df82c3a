"""Runs tests/compat on earlier releases of vLLM, each in an environment of its official wheel.

An environment takes about 9 GB, so they are built one at a time, and deleted after use.
Arguments after `--` go to pytest, in place of tests/compat.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import click

RELEASES = ("0.18.1", "0.20.1", "0.27.1", "0.32.0")
ROOT = Path(__file__).resolve().parents[1]
_TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout")


def build(release: str, home: Path) -> None:
    ready = home / "ready"
    if ready.exists():
        return
    click.echo(f"Installing vLLM {release} into {home}, about 9 GB.")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    # The cache lies inside the environment, so that it is linked to and is deleted with it.
    install = [*uv, "pip", "install", "--python", str(home), "--cache-dir", str(home / "cache")]
    wheel = ["--only-binary", "vllm", f"vllm=={release}"]
    for command in (
        [*uv, "venv", "--allow-existing", "--python", sys.executable, str(home)],
        [*install, *wheel, *_TEST_TOOLS, "--editable", str(ROOT)],
        # The rig's own requirement is today's release.
        [*install, "--no-deps", "--editable", str(ROOT / "tools")],
    ):
        subprocess.run(command, check=True)
    ready.touch()


def passes(home: Path, arguments: tuple[str, ...]) -> bool:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tools")]),
        "RIG_BUILD": str(home / "rig"),  # what is compiled there belongs to one release
        "RIG_WARM": "",  # the parent imports the libraries of the current release
        "COMPAT_CURRENT_PYTHON": sys.executable,  # some snapshots are replayed on today's too
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [str(home / "bin" / "python"), "-m", "pytest", *(arguments or ["tests/compat"])]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


@click.command(help=__doc__)
@click.option(
    "--release",
    "releases",
    metavar="VERSION",
    multiple=True,
    help=f"In place of {', '.join(RELEASES)}. May be repeated.",
)
@click.option("--keep", is_flag=True, help="Keep the environments, for the next run to reuse.")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=ROOT / "build" / "compat",
    help="Where they are built. The default is build/compat.",
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def main(releases: tuple[str, ...], keep: bool, folder: Path, arguments: tuple[str, ...]) -> None:
    results = {}
    for release in releases or RELEASES:
        home = folder / f"vllm-{release}"
        try:
            build(release, home)
            results[release] = "passed" if passes(home, arguments) else "FAILED"
        except subprocess.CalledProcessError:
            results[release] = "FAILED to install"
        finally:
            if not keep:
                shutil.rmtree(home, ignore_errors=True)
    for release, result in results.items():
        click.echo(f"vLLM {release}: {result}")
    sys.exit(any(result != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
