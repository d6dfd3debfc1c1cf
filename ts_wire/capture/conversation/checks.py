"""What can be wrong with one message that decodes."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from ts_wire.capture.conversation.entry import Entry
from ts_wire.capture.dialects import fields, recognition
from ts_wire.capture.dialects.decoding import payload_frames
from ts_wire.capture.display.wording import printable, value_text
from ts_wire.capture.findings import Finding, Findings
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Kind, Node
from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.text import counted
from ts_wire.wire import Wire

_GATEWAY_NEEDS = (
    "max_model_len",
    "num_gpu_blocks",
    "prefix_granularity",
    "dtype",
    "vllm_version",
    "world_size",
    "data_parallel_size",
)
_GATEWAY_DTYPES = ("bfloat16", "float16", "float32")
_WIRE_REVISION = 1
_REPLY_LAYOUT = [field.name for field in fields.fields_of(ControlReplySlim)]
# Lists in a batch that need not have an entry for each request.
_NOT_COLUMNS = {"rids", "output_hidden_states", "BatchStrOut.output_ids"}


class Columns:
    """Checks the batches of one class. Every output passes here, so the good case is short."""

    def __init__(self, cls: type[Wire]) -> None:
        self._is_slim = cls.tag() == BatchTokenIDOutSlim.tag()
        self._full: list[str] = []
        self._optional: list[str] = []
        for field in fields.fields_of(cls):
            if (
                _is_list(field.node)
                and not {field.name, f"{cls.tag()}.{field.name}"} & _NOT_COLUMNS
            ):
                is_full = field.required if self._is_slim else field.name == "finished_reasons"
                (self._full if is_full else self._optional).append(field.attribute)
        self._get_full = _tuple_getter(self._full)
        self._get_optional = _tuple_getter(self._optional)

    def check(self, entry: Entry, count: int, findings: Findings) -> None:
        batch = entry.value
        for column in self._get_full(batch):
            if column is None or len(column) != count:
                return self._report(entry, count, findings)
        for column in filter(None, self._get_optional(batch)):
            if len(column) != count:
                return self._report(entry, count, findings)
        return None

    def _report(self, entry: Entry, count: int, findings: Findings) -> None:
        sizes = {
            name: len(getattr(entry.value, name) or ()) for name in self._full + self._optional
        }
        ragged = [
            f"{name} has {size:,}"
            for name, size in sizes.items()
            if size != count and (size or name in self._full)
        ]
        if ragged:
            text = f"{entry.tag}: ragged columns: {counted(count, 'request')}, but "
            consequence = "; the gateway drops the batch" if self._is_slim else ""
            findings.fault("ragged-columns", text + ", ".join(ragged) + consequence, entry.index)


def _is_list(node: Node) -> bool:
    array = node.by_format.get(Format.ARRAY)
    only_lists = node.by_format.keys() <= {Format.ARRAY, Format.NIL}
    return array is not None and array.kind is Kind.LIST and only_lists


def _tuple_getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda value: tuple(getattr(value, name) for name in names)


def check_weight_update(entry: Entry, findings: Findings) -> None:
    update = fields.weight_update_in(entry.tag, entry.value)
    if update is not None and len(set(map(len, update))) > 1:
        names, dtypes, shapes = map(len, update)
        text = (
            f"{entry.tag}: the weight update's lists differ in length: "
            f"{counted(names, 'name')}, {counted(dtypes, 'dtype')}, {counted(shapes, 'shape')}"
        )
        findings.fault("weight-lists", text, entry.index)


def check_registration(entry: Entry, findings: Findings) -> None:
    registration = entry.value
    keys = recognition.map_keys(payload_frames(entry.message.frames)[0])
    reasons = [f"it lacks {name}" for name in _GATEWAY_NEEDS if name not in keys]
    dtype = getattr(registration, "dtype", None)
    if "dtype" in keys and dtype not in _GATEWAY_DTYPES:
        reasons.append(f"dtype {value_text(dtype)} is none of {', '.join(_GATEWAY_DTYPES)}")
    if getattr(registration, "kv_events_config", None) == {}:
        reasons.append("kv_events_config is an empty map, not nil")
    if reasons:
        text = f"the gateway would refuse this registration, in silence: {'; '.join(reasons)}"
        findings.fault("registration-refused", text, entry.index)
    _check_control_calls(entry, findings)
    _check_capabilities(entry, findings)


def _check_control_calls(entry: Entry, findings: Findings) -> None:
    layouts = getattr(entry.value, "positional_layouts", None)
    layout = layouts.get("ControlReplySlim") if isinstance(layouts, dict) else None
    if layout == _REPLY_LAYOUT:
        return
    cause = "lacks ControlReplySlim"
    if layout is not None:
        cause = f"gives ControlReplySlim as {value_text(layout)}, not {_REPLY_LAYOUT}"
    text = (
        f"this registration switches the gateway's control calls off: positional_layouts {cause}, "
        "so /flush_cache reports success and sends nothing"
    )
    # An engine that never claimed to take calls works as it was meant to.
    takes = fields.list_in(getattr(entry.value, "capabilities", None), "request_types")
    wants_calls = layout is not None or "control" in takes
    (findings.fault if wants_calls else findings.remark)("control-calls-off", text, entry.index)


def _check_capabilities(entry: Entry, findings: Findings) -> None:
    capabilities = getattr(entry.value, "capabilities", None)
    revision = getattr(capabilities, "wire_revision", 0)
    if isinstance(revision, int) and revision > _WIRE_REVISION:
        text = f"a newer peer: the engine declares wire revision {revision}"
        findings.remark("newer-peer", text, entry.index)
    if not isinstance(entry.value, EngineCoreReadyResponse):
        return
    from ts_wire.schema import compare_registration

    for skew in compare_registration(entry.value):
        place = skew.message if skew.field is None else f"{skew.message}.{skew.field}"
        text = printable(f"the engine declares another layout: {place}: {skew.consequence}")
        findings.add(Finding("layout-skew", text, skew.breaking, entry.index))


class NewerFields:
    """Remarks on fields that we do not know, once for each struct that has them."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._reported: set[type] = set()
        self._nested: dict[type, list[str]] = {}

    def nested_in(self, cls: type) -> list[str]:
        """Return the attributes that may hold structs."""
        nested = self._nested.get(cls)
        if nested is None:
            nested = [each.attribute for each in fields.fields_of(cls) if _holds_struct(each.node)]
            self._nested[cls] = nested
        return nested

    def check(self, value: Any, index: int) -> None:
        if isinstance(value, Wire):
            if value.unknown_fields is not None and type(value) not in self._reported:
                self._reported.add(type(value))
                text = f"a newer peer: {value.tag()} has {' and '.join(_extras(value))}"
                self._findings.remark("newer-peer", text, index)
            for attribute in self.nested_in(type(value)):
                if (nested := getattr(value, attribute)) is not None:
                    self.check(nested, index)
        elif isinstance(value, (list, tuple, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                self.check(item, index)


def _holds_struct(node: Node) -> bool:
    return bool(node.declarations) or any(map(_holds_struct, node.items))


def _extras(value: Wire) -> Iterator[str]:
    unknown = value.unknown_fields
    assert unknown is not None
    if unknown.trailing:
        count = counted(len(unknown.trailing), "unknown field")
        yield f"{count} at its end, {value_text(unknown.trailing)}"
    if unknown.named:
        yield f"the unknown fields {value_text(list(unknown.named))}"
    if unknown.frames:
        yield f"{counted(len(unknown.frames), 'frame')} that no known field names"
