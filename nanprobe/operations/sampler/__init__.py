"""The sampler. An incident's kind names the stage that spoiled the row, as in `sampler.min_p`."""

from dataclasses import replace

from nanprobe.incident import Role
from nanprobe.operations.spec import Columns, Kind, Operand, Operation, Scan

_DRAW = Kind(
    "sampler.draw",
    "{site} ({backend})",
    sentence="{what} drew a token that was masked or outside the vocabulary{where}",
)

SAMPLER = Operation(
    name="sampler",
    family=__name__,
    kind=Kind("sampler.processors", "{site} ({backend})"),
    operands=(
        Operand("output", Role.OUTPUT, scan=Scan.CANDIDATES),
        Operand("logprobs", Role.OUTPUT, scan=Scan.MASKED, columns=Columns.FEATURES),
        Operand("drawn_logit", Role.OUTPUT, scan=Scan.FINITE, columns=Columns.FEATURES),
        # The logits site has scanned these already, and the masks since then only add -Inf.
        Operand("input", Role.INPUT),
        Operand("unfiltered", Role.INNER),
        Operand("slots", Role.INDEX, is_structure=True),
        *(Operand(name, Role.INDEX) for name in ("positions", "sampled", "ranks")),
    ),
    columns=Columns.VOCABULARY,
    rows_are_tokens=False,
    follows_request=True,
)

# For a sampler that works in place, whose input is gone but was scanned by the site before.
SAMPLER_STAGE = replace(
    SAMPLER,
    name="sampler_stage",
    operands=(
        Operand("output", Role.OUTPUT, scan=Scan.CANDIDATES),
        Operand("probabilities", Role.OUTPUT, scan=Scan.FINITE),
    ),
    why_no_reference="the sampler works in place, so its input was not kept",
)

OPERATIONS = (SAMPLER, SAMPLER_STAGE)
KINDS = (SAMPLER.kind, _DRAW)
