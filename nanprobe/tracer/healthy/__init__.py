"""Copies of healthy calls, for `nanprobe capture` and for the audit."""
