"""Adds nanprobe.pth to the wheel, which pyproject.toml has no way to say."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Python runs this line as it starts. Unless NANPROBE is set, it imports nothing new.
LINE = (
    "import os; os.environ.get('NANPROBE') and "
    "__import__('nanprobe.engines.sglang', fromlist=['_']).register_in_a_fork()\n"
)


class WithStartUpFile(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            Path(self.build_lib, "nanprobe.pth").write_text(LINE)


setup(cmdclass={"build_py": WithStartUpFile})
