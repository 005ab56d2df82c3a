"""The seams of releases before 0.35. Each is chosen by what is present, never by a version.

A file's docstring names the releases that need it. To drop them, delete the file and the branch
that imports it.
"""
