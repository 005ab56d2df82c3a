"""Swaps the kernels of recurrent layers for stand-ins."""

from rig.inside.binding import Binder


def install(binder: Binder) -> None:
    pass
