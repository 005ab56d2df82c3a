"""Swaps the kernels of sparse MLA and its indexer for stand-ins."""

from rig.inside.binding import Binder


def install(binder: Binder) -> None:
    pass
