"""Decodes a captured message, working out whose it is and which struct."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ts_wire.capture.dialects import recognition, shapes
from ts_wire.capture.dialects.dialect import Dialect
from ts_wire.capture.dialects.shapes import payload_frames
from ts_wire.capture.dialects.tokenspeed import TokenSpeed
from ts_wire.capture.message import CapturedMessage, CaptureError
from ts_wire.codec import backends, faults, payloads, plan
from ts_wire.codec.formats import is_pickle, read_head
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.plan import Node
from ts_wire.errors import DecodeError, UnknownTagError
from ts_wire.frames import ABORT, ABORT_RIDS, ADD, ENCODE, ENGINE_CORE_DEAD, Abort, EngineDead
from ts_wire.text import quoted
from ts_wire.wire import Wire

PICKLE, UNREADABLE = "(pickle)", "(unreadable)"
_TAG_OF_TYPE_BYTE = {ADD: "TokenizedGenerateReqInput", ENCODE: "EncodeRequest"}
_SGLANG_ADVICE = "; start SGLang with SGLANG_USE_PICKLE_IPC=0"
# The handshake is the same for every engine.
_OWN_SOCKETS = ("input", "output", "events")
_MOST_REMEMBERED = 1024


class Decoded(NamedTuple):
    """Either `value` or `error`."""

    tag: str
    value: Any
    error: DecodeError | None


def raw_value(payload: bytes) -> Any:
    """Return a payload's structure, without names.

    Raises:
        DecodeError: It is not one msgpack value.
    """
    return payloads.decode_payload(backends.active, plan.ANY, payload, None, DEFAULT_LIMITS)


class Catalog:
    """Every dialect with its classes. A schema's take the place of those of its own engine.

    Attributes:
        dialects: The schema's engine first, and otherwise TokenSpeed.
        foreign: The dialect of each address at which another engine than TokenSpeed was heard.
        unknown_tags: Their errors, since finding the nearest known tag is slow.
    """

    def __init__(self, classes: Mapping[str, type[Wire]] | None = None) -> None:
        fitting = (each for each in recognition.DIALECTS if each.TELLING_CLASS in (classes or ()))
        owner = next(fitting, TokenSpeed)
        self._by_precedence = [
            each(classes if each is owner else None) for each in recognition.DIALECTS
        ]
        self.dialects = sorted(self._by_precedence, key=lambda each: type(each) is not owner)
        (self.tokenspeed,) = (each for each in self.dialects if isinstance(each, TokenSpeed))
        self.foreign: dict[str | None, Dialect] = {}
        self.unknown_tags: dict[str | None, DecodeError] = {}

    def find(self, tag: str, dialect: str | None = None) -> type[Wire] | None:
        found = (each.find(tag) for each in self.dialects if dialect in (None, each.name))
        return next(filter(None, found), None)

    def hint_for(self, name: str) -> str:
        return faults.nearest(name, [*self.dialects[0].classes, "Abort", "EngineDead"])

    def node_named(self, name: str) -> Node:
        """Raises CaptureError if no struct has that name."""
        if name == "Abort":
            return ABORT_RIDS
        cls = self.find(name)
        if cls is None:
            raise CaptureError(f"unknown type {quoted(name)}{self.hint_for(name)}")
        return cls.__wire__.node

    def dialect_of(self, message: CapturedMessage) -> Dialect:
        """Go by the message itself or, if it could be anybody's, by earlier ones at its address."""
        for dialect in self._by_precedence:
            if dialect.role_of(message.frames) is None:
                continue
            if dialect is self.tokenspeed:
                self.foreign.pop(message.address, None)
            elif message.socket is not None and len(self.foreign) < _MOST_REMEMBERED:
                self.foreign[message.address] = dialect
            return dialect
        known = self.foreign.get(message.address) if message.socket in _OWN_SOCKETS else None
        return known or self.dialects[0]

    def decode(self, message: CapturedMessage, dialect: Dialect | None = None) -> Decoded:
        frames, type_byte = payload_frames(message.frames), shapes.type_byte_of(message.frames)
        payload = frames[0] if frames else b""
        if payload == ENGINE_CORE_DEAD and len(message.frames) == 1:
            return Decoded("EngineDead", EngineDead(), None)
        tag, node = self.choose(message, dialect)
        is_tagged = node is self.tokenspeed.tagged
        known_error = self.unknown_tags.get(tag) if is_tagged else None
        if known_error is not None and shapes.is_one_value(payload):
            head = read_head(payload, 0)
            if head is not None and head.body == known_error.offset:
                return Decoded(tag, None, known_error)
        try:
            if type_byte is not None and type_byte not in recognition.TYPE_BYTES:
                reason = f"expected a type byte from 00 to 03, got {type_byte.hex()}"
                raise faults.placed(DecodeError, ["request"], reason)
            value = payloads.decode_frames(backends.active, node, frames, DEFAULT_LIMITS)
            is_ours = self.tokenspeed.find(tag) is type(value) or node is ABORT_RIDS
            if type_byte and is_ours and _TAG_OF_TYPE_BYTE.get(type_byte, tag) != tag:
                reason = f"type byte {type_byte.hex()} announces {_TAG_OF_TYPE_BYTE[type_byte]}"
                raise faults.placed(DecodeError, [tag], reason)
        except DecodeError as error:
            if tag == PICKLE and b"sglang" in payload[:256]:
                error.args = (str(error).partition(";")[0] + _SGLANG_ADVICE,)
            if tag == UNREADABLE and shapes.is_container(payload) and shapes.is_one_value(payload):
                error.args = (f"{error}; name an untagged struct with --type",)
            is_unknown = isinstance(error, UnknownTagError) and len(error.path) == 1
            if is_unknown and is_tagged and len(self.unknown_tags) < _MOST_REMEMBERED:
                self.unknown_tags[tag] = error
            return Decoded(tag, None, error.with_traceback(None))
        return Decoded(tag, Abort(value) if node is ABORT_RIDS else value, None)

    def choose(self, message: CapturedMessage, dialect: Dialect | None = None) -> tuple[str, Node]:
        """Return the name of a message's type, and the plan to read its payload with."""
        dialect = dialect or self.dialect_of(message)
        payload, name = shapes.payload_of(message.frames), message.type_name
        if name == "Abort":
            return name, ABORT_RIDS
        if name is not None and (cls := dialect.find(name) or self.find(name)):
            return name, cls.__wire__.node
        if is_pickle(payload):
            return PICKLE, self.tokenspeed.tagged
        has_abort_byte = shapes.type_byte_of(message.frames) == ABORT
        if has_abort_byte or (message.socket is None and self._is_abort(payload)):
            return "Abort", ABORT_RIDS
        chosen = dialect.choose(message) or self.tokenspeed.choose(message)
        return chosen or (UNREADABLE, self.tokenspeed.tagged)

    def _is_abort(self, payload: bytes) -> bool:
        """A bare list of strings is an abort, unless the first looks like a tag."""
        tag = shapes.peek_tag(payload)
        if tag is None:
            return payload == b"\x90"
        if self.tokenspeed.find(tag) or shapes.is_class_name(tag):
            return False
        try:
            return all(type(item) is str for item in raw_value(payload))
        except DecodeError:
            return False
