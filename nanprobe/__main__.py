"""`python -m nanprobe`."""

from nanprobe.cli import main

main(prog_name="nanprobe")
