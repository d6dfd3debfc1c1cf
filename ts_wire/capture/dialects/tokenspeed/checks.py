"""What can be wrong with one of TokenSpeed's messages, whatever came before it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from ts_wire.capture.dialects import fields, shapes
from ts_wire.capture.dialects.dialect import Check, Flaw
from ts_wire.capture.dialects.tokenspeed import weights
from ts_wire.capture.message import CapturedMessage
from ts_wire.codec.plan import Kind
from ts_wire.messages.calls import GATEWAY_REPLY_LAYOUT
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.rules.requests import objection_to_weights
from ts_wire.text import counted
from ts_wire.wire import Wire
from ts_wire.wording import printable, value_text

# These are facts about the released gateway, so they do not follow our own classes.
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
# Lists in a batch that need not have an entry for each request.
_NOT_COLUMNS = {"rids", "output_hidden_states", "BatchStrOut.output_ids"}


def is_batch(cls: type) -> bool:
    """A batch has a column of request ids and one of finish reasons."""
    types = {field.attribute: field.node for field in fields.fields_of(cls)}
    rid = fields.item_of(types["rids"]) if "rids" in types else None
    return rid is not None and rid.kind is Kind.STR and "finished_reasons" in types


def check_for(tag: str, cls: type) -> Check | None:
    if issubclass(cls, Wire) and is_batch(cls):
        return _Columns(cls).check
    if tag == EngineCoreReadyResponse.tag():
        return lambda value, message: list(_check_registration(value, message))
    return partial(_check_weights, tag) if tag in weights.MAY_LIST_WEIGHTS else None


class _Columns:
    """Checks the batches of one class. Every output passes here, so the good case is short."""

    def __init__(self, cls: type[Wire]) -> None:
        self._tag, self._is_slim = cls.tag(), cls.tag() == BatchTokenIDOutSlim.tag()
        self._full: list[str] = []
        self._optional: list[str] = []
        for field in fields.fields_of(cls):
            is_excepted = {field.name, f"{self._tag}.{field.name}"} & _NOT_COLUMNS
            if fields.item_of(field.node) is not None and not is_excepted:
                is_full = field.required if self._is_slim else field.name == "finished_reasons"
                (self._full if is_full else self._optional).append(field.attribute)
        self._get_full = _tuple_getter(self._full)
        self._get_optional = _tuple_getter(self._optional)

    def check(self, batch: Any, message: CapturedMessage) -> Sequence[Flaw]:
        count = len(batch.rids or ())
        for column in self._get_full(batch):
            if column is None or len(column) != count:
                return self._ragged(batch, count)
        if any(optional := self._get_optional(batch)):
            for column in optional:
                if column and len(column) != count:
                    return self._ragged(batch, count)
        return ()

    def _ragged(self, batch: Any, count: int) -> list[Flaw]:
        sizes = {name: len(getattr(batch, name) or ()) for name in self._full + self._optional}
        ragged = ", ".join(
            f"{name} has {size:,}"
            for name, size in sizes.items()
            if size != count and (size or name in self._full)
        )
        text = f"{self._tag}: ragged columns: {counted(count, 'request')}, but {ragged}"
        consequence = "; the gateway drops the batch" if self._is_slim else ""
        return [Flaw("ragged-columns", text + consequence)] if ragged else []


def _tuple_getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda value: tuple(getattr(value, name) for name in names)


def _check_weights(tag: str, value: Any, message: CapturedMessage) -> list[Flaw]:
    update = weights.weight_update_in(tag, value)
    if update is None:
        return []
    if len(set(map(len, update))) > 1:
        names, dtypes, shapes = map(len, update)
        text = (
            f"{tag}: the weight update's lists differ in length: "
            f"{counted(names, 'name')}, {counted(dtypes, 'dtype')}, {counted(shapes, 'shape')}"
        )
        return [Flaw("weight-lists", text)]
    # A call's body is untyped, and an engine refuses one of the wrong types in good time.
    objection = objection_to_weights(*update) if update.is_well_typed() else None
    text = f"{tag}: {objection}; the engine raises before the broadcast, and the trainer hangs"
    return [Flaw("weight-tensors", text)] if objection else []


def _check_registration(registration: Any, message: CapturedMessage) -> Iterator[Flaw]:
    keys = shapes.map_keys(shapes.payload_of(message.frames))
    reasons = [f"it lacks {name}" for name in _GATEWAY_NEEDS if name not in keys]
    dtype = getattr(registration, "dtype", None)
    if "dtype" in keys and dtype not in _GATEWAY_DTYPES:
        reasons.append(f"dtype {value_text(dtype)} is none of {', '.join(_GATEWAY_DTYPES)}")
    if getattr(registration, "kv_events_config", None) == {}:
        reasons.append("kv_events_config is an empty map, not nil")
    if reasons:
        text = f"the gateway would refuse this registration, in silence: {'; '.join(reasons)}"
        yield Flaw("registration-refused", text)
    yield from _check_control_calls(registration)
    yield from _check_capabilities(registration)


def _check_control_calls(registration: Any) -> Iterator[Flaw]:
    layouts = getattr(registration, "positional_layouts", None)
    layout = layouts.get("ControlReplySlim") if isinstance(layouts, dict) else None
    if layout == GATEWAY_REPLY_LAYOUT:
        return
    cause = "lacks ControlReplySlim"
    if layout is not None:
        cause = f"gives ControlReplySlim as {value_text(layout)}, not {GATEWAY_REPLY_LAYOUT}"
    text = (
        f"this registration switches the gateway's control calls off: positional_layouts {cause}, "
        "so /flush_cache reports success and sends nothing"
    )
    # An engine that never claimed to take calls works as it was meant to.
    takes = fields.list_in(getattr(registration, "capabilities", None), "request_types")
    yield Flaw("control-calls-off", text, is_fault=layout is not None or "control" in takes)


def _check_capabilities(registration: Any) -> Iterator[Flaw]:
    revision = getattr(getattr(registration, "capabilities", None), "wire_revision", 0)
    if isinstance(revision, int) and revision > _WIRE_REVISION:
        text = f"a newer peer: the engine declares wire revision {revision}"
        yield Flaw("newer-peer", text, is_fault=False)
    if not isinstance(registration, EngineCoreReadyResponse):
        return
    from ts_wire.schema import compare_registration

    for skew in compare_registration(registration):
        place = skew.message if skew.field is None else f"{skew.message}.{skew.field}"
        text = printable(f"the engine declares another layout: {place}: {skew.consequence}")
        yield Flaw("layout-skew", text, skew.breaking)
