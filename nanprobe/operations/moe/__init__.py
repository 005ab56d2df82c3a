"""A mixture of experts on one rank: the router, this rank's experts and the shared experts."""

from nanprobe.incident import Role
from nanprobe.operations.spec import Keep, Kind, Operand, Operation, Scan

MOE = Operation(
    name="moe",
    family=__name__,
    kind=Kind("moe", "the MoE ({backend})", feeds_residual=True),
    operands=(
        Operand("output", Role.OUTPUT, scan=Scan.FINITE),
        # These two exist only if the output is deferred.
        Operand("output_slots", Role.INDEX, Keep.MAP, is_structure=True),
        Operand("output_weights", Role.OUTPUT, scan=Scan.FINITE),
        Operand("shared_output", Role.OUTPUT, scan=Scan.FINITE),
        Operand("input", Role.INPUT, scan=Scan.FINITE),
        Operand("input_as_logits", Role.INPUT, scan=Scan.FINITE),
        Operand("input_scales", Role.INPUT),
        Operand("shared_input", Role.INPUT),
        Operand("router_logits", Role.INNER),  # an input, where the gate runs outside the site
        Operand("topk_weights", Role.INNER),
        Operand("topk_ids", Role.INDEX, is_structure=True),
    ),
)

DISPATCH = Operation(
    name="moe_dispatch",
    family=__name__,
    kind=Kind("moe.dispatch", "the dispatch to the experts ({backend})"),
    operands=tuple(
        Operand(name, Role.INPUT, scan=Scan.FINITE)
        for name in ("input", "input_scales", "router_logits", "topk_weights", "topk_ids")
    ),
    why_no_reference="this site only watches values pass, and computes nothing",
)

OPERATIONS = (MOE, DISPATCH)
KINDS = (MOE.kind, DISPATCH.kind)
