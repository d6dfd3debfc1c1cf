"""Compares the layouts that an engine declares when it registers with ours."""

from dataclasses import replace

from ts_wire.messages.calls import GATEWAY_REPLY_LAYOUT, ControlReplySlim
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.schema.comparison.findings import Finding
from ts_wire.schema.comparison.structs import compare
from ts_wire.schema.describe import own_messages
from ts_wire.schema.file.json_cursor import is_name
from ts_wire.schema.model import ANY, Description, FieldSpec, StructSpec
from ts_wire.text import quoted


def compare_registration(registration: EngineCoreReadyResponse) -> list[Finding]:
    """Return how the engine's output columns and positional layouts differ from ours.

    A registration gives names only, so types and defaults are taken to be ours. What it does not
    declare gives no finding.
    """
    # Every engine registers the reply as the gateway wants it, whichever fields it has gained.
    for_the_gateway = ControlReplySlim.tag(), GATEWAY_REPLY_LAYOUT
    layouts = [each for each in registration.positional_layouts.items() if each != for_the_gateway]
    capabilities = registration.capabilities
    if capabilities is not None and capabilities.output_columns:
        layouts.append((BatchTokenIDOutSlim.tag(), capabilities.output_columns))
    findings = [each for name, fields in layouts for each in _compare(_shown(name), fields)]
    return sorted(dict.fromkeys(findings), key=lambda finding: not finding.breaking)


def _shown(name: str) -> str:
    return name if is_name(name) else quoted(name)


def _compare(name: str, field_names: list[str]) -> list[Finding]:
    found = own_messages().find(name)
    if found is None:
        ours, theirs = {}, StructSpec(name=name, layout="array", fields=())
    else:
        untyped = {field.name: replace(field, type=ANY, doc="") for field in found.fields}
        ours = {found.name: replace(found, fields=tuple(untyped.values()), reply=None)}
        theirs = replace(
            ours[found.name],
            layout="array" if found.layout == "map" else found.layout,
            fields=tuple(untyped.get(each) or _new_field(_shown(each)) for each in field_names),
        )
    return compare(
        Description(name="ts_wire", messages=ours),
        Description(name="the engine", messages={theirs.name: theirs}),
    )


def _new_field(name: str) -> FieldSpec:
    return FieldSpec(name=name, type=ANY, required=False, computed_default="its default")
