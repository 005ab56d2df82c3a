"""Checks what each release of vLLM changed in the parts that nanprobe's plugin touches.

It reads the official wheels, and installs and runs none of them. Each change must be listed in
tests/compat/seams.toml, under a note on how the plugin meets it. Name a newer release to see what
that one changes.
"""

import ast
import difflib
import fnmatch
import functools
import itertools
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parents[1]
PLUGIN = ROOT / "nanprobe" / "engines" / "vllm"
RECORD = ROOT / "tests" / "compat" / "seams.toml"
_CLASS = re.compile(rb"^class (\w+)", re.MULTILINE)

Members = dict[str, ast.FunctionDef | None]  # None for an attribute


class Plugin:
    """The names in the plugin's source. One in a string may be that of a method that it wraps."""

    def __init__(self, folder: Path) -> None:
        nodes = [x for path in folder.rglob("*.py") for x in ast.walk(ast.parse(path.read_text()))]
        constants = (node.value for node in nodes if isinstance(node, ast.Constant))
        self.strings = {each for each in constants if isinstance(each, str)}
        self.names = self.strings | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        only_typed = {
            each
            for node in nodes
            if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
            for each in node.body
        }
        self.imports = {
            (node.module, alias.name)
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node not in only_typed
            if node.module and node.module.startswith("vllm")
            for alias in node.names
        }


class Wheel:
    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            files = (name for name in archive.namelist() if re.fullmatch(r"vllm/.*\.py", name))
            self._sources = {_module_of(name): archive.read(name) for name in files}
        self._parse = functools.cache(lambda module: ast.parse(self._sources.get(module, b"")))

    def class_names(self) -> set[str]:
        return {name.decode() for text in self._sources.values() for name in _CLASS.findall(text)}

    def exports(self, module: str, name: str) -> bool:
        text = self._sources.get(module, b"")
        is_lazy = b"import *" in text  # which of its names that brings is not followed
        return is_lazy or bool(re.search(rf"\b{name}\b".encode(), text))

    def members(self, pattern: str) -> Iterator[Members]:
        """Of each match of `module:class`, which may have wildcards, or of `module` itself."""
        modules, _, name = pattern.partition(":")
        for module in fnmatch.filter(self._sources, f"vllm.{modules}"):
            body = self._parse(module).body
            if not name:
                yield {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
            for node in body:
                if isinstance(node, ast.ClassDef) and fnmatch.fnmatchcase(node.name, name):
                    yield self._of_class(module, node)

    def _of_class(self, module: str, node: ast.ClassDef) -> Members:
        """With the members of its bases and of its inner classes."""
        found: Members = {}
        for base in reversed(node.bases):
            name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
            if parent := self._find_class(module, name):
                found |= self._of_class(*parent)
        for each in ast.walk(node):
            if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store):
                found |= {each.attr: None} if ast.unparse(each.value) == "self" else {}
        for each in node.body:
            if isinstance(each, ast.FunctionDef):
                is_property = "property" in "".join(map(ast.unparse, each.decorator_list))
                found[each.name] = None if is_property else each
            elif isinstance(each, ast.AnnAssign):
                found[ast.unparse(each.target)] = None
            elif isinstance(each, ast.Assign):
                found[ast.unparse(each.targets[0])] = None
            elif isinstance(each, ast.ClassDef):
                found |= {each.name: None, **self._of_class(module, each)}
        return found

    def _find_class(self, module: str, name: str) -> tuple[str, ast.ClassDef] | None:
        """Also gives the module that defines it, through any chain of imports."""
        for node in self._parse(module).body:
            if isinstance(node, ast.ClassDef) and node.name == name:
                return module, node
            if isinstance(node, ast.ImportFrom) and node.module and node.module != module:
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return self._find_class(node.module, alias.name)
        return None


def seams(wheel: Wheel, plugin: Plugin, parts: Mapping[str, str]) -> set[str]:
    """One line for each thing that the wheel has and the plugin names."""
    found = {f"class {name}" for name in wheel.class_names() & plugin.strings}
    found |= {f"{module}.{name}" for module, name in plugin.imports if wheel.exports(module, name)}
    for label, pattern in parts.items():
        for members in wheel.members(pattern):
            found.add(label)
            for name in members.keys() & plugin.names - {"__init__"}:
                method = members[name] if name in plugin.strings else None
                # A family's attributes come and go with its members, and are read with defaults.
                if method or "*" not in pattern:
                    found.add(f"{label}.{name}{_parameters(method) if method else ''}")
    return found


def changes(before: set[str], after: set[str]) -> set[str]:
    """`+` is new, `-` is gone, and `~` is a method whose parameters changed."""
    # A part that comes or goes is one change, and not one for each of its members.
    whole = tuple(f"{line}." for line in before ^ after if line.isidentifier())
    old, new = (
        {line for line in lines if not line.startswith(whole)}
        for lines in (before - after, after - before)
    )
    found = set()
    for was, now in itertools.product(sorted(old), sorted(new)):
        (name, *had), (other, *has) = (re.findall(r"[\w.]+", line) for line in (was, now))
        if name == other and "(" in was and was in old and now in new:
            old, new = old - {was}, new - {now}
            edits = (each.replace(" ", "") for each in difflib.ndiff(had, has) if each[0] in "+-")
            found.add(" ".join(["~", name, *edits]))
    return found | {f"- {line}" for line in old} | {f"+ {line}" for line in new}


def _parameters(method: ast.FunctionDef) -> str:
    named = [*method.args.args, *method.args.kwonlyargs]
    return f"({', '.join(each.arg for each in named if each.arg != 'self')})"


def _module_of(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _read(release: str, folder: Path | None) -> Wheel:
    with tempfile.TemporaryDirectory() as spare:
        home, name = folder or Path(spare), f"vllm-{release}-*.whl"
        if not any(home.glob(name)):
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            wheel = ["--only-binary", "vllm", "--dest", str(home), f"vllm=={release}"]
            if subprocess.run([*pip, *wheel]).returncode:
                raise click.ClickException(f"pip could not download a wheel of vLLM {release}.")
        return Wheel(next(home.glob(name)))


def check(folder: Path | None, newer: Sequence[str] = ()) -> bool:
    """Prints each release's verdict. Without a folder, no wheel is kept."""
    record, plugin, is_known = tomllib.loads(RECORD.read_text()), Plugin(PLUGIN), True
    releases = [*record["changes"], *newer]
    found = ((name, seams(_read(name, folder), plugin, record["parts"])) for name in releases)
    for (_, before), (release, after) in itertools.pairwise(found):
        changed, listed = changes(before, after), set(record["changes"].get(release, ()))
        click.echo(f"vLLM {release}: {len(changed)} changes, {len(changed - listed)} not listed")
        for line in sorted(changed ^ listed, key=lambda line: line[2:]):
            click.echo(f'    "{line}",' + "  # listed, but not found" * (line in listed))
        is_known &= changed == listed
    return is_known


@click.command(help=__doc__)
@click.option(
    "--wheels",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder that keeps the wheels, 300 MB each, for the next run.",
)
@click.argument("newer", nargs=-1)
def main(wheels: Path | None, newer: tuple[str, ...]) -> None:
    sys.exit(not check(wheels, newer))


if __name__ == "__main__":
    main()
