"""Recurrent layers: GDN, KDA and Mamba2, each with the convolution before it."""

from nanprobe.operations.spec import Kind, Operation

OPERATIONS: tuple[Operation, ...] = ()
KINDS: tuple[Kind, ...] = ()
