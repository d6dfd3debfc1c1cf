"""Decodes a captured message, working out whose it is and which struct."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ts_wire.capture.dialects import recognition, shapes
from ts_wire.capture.dialects.dialect import Dialect, handshake_name
from ts_wire.capture.dialects.own_protocol import OwnProtocol
from ts_wire.capture.dialects.shapes import payload_frames
from ts_wire.capture.dialects.signals import replay_signal
from ts_wire.capture.message import CapturedMessage, CaptureError
from ts_wire.codec import backends, faults, payloads, plan
from ts_wire.codec.formats import is_pickle, read_head
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.plan import Node
from ts_wire.errors import DecodeError, UnknownTagError, WireError
from ts_wire.frames import ABORT, ABORT_RIDS, ENGINE_CORE_DEAD, Abort, EngineDead
from ts_wire.text import quoted
from ts_wire.wire import Wire

if TYPE_CHECKING:
    from ts_wire.schema import Schema

PICKLE, UNREADABLE = "(pickle)", "(unreadable)"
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
    """Every dialect with its classes.

    A user's classes take the place of those of their engine. If they are no known engine's, they
    are a protocol of its own. Without them, a message's `schema` gives the classes to read it with.

    Attributes:
        dialects: That of the user's classes first, and otherwise the `fallback`.
        fallback: The dialect of whatever no other claims.
    """

    def __init__(self, classes: Mapping[str, type[Wire]] | None = None) -> None:
        engine = _engine_of(classes or {})
        owner = engine or recognition.DIALECTS[-1]
        self._engines = [
            each(classes, classes is not None) if each is owner else each(None)
            for each in recognition.DIALECTS
        ]
        self.fallback = self._engines[-1]
        self.dialects = sorted(self._engines, key=lambda each: type(each) is not owner)
        self._usual, self._has_classes = self.dialects[0], classes is not None
        self._own = OwnProtocol(classes) if classes and engine is None else None
        self.dialects[:0] = [self._own] if self._own else []
        # The dialect of each address at which another than the fallback was heard.
        self._heard: dict[str | None, Dialect] = {}
        self._by_schema: dict[int, tuple[Schema, Dialect | None]] = {}
        # Errors are kept by their tag, since finding the nearest known tag is slow.
        self._unknown_tags: dict[str | None, DecodeError] = {}

    def find(self, tag: str, dialect: str | None = None) -> type[Wire] | None:
        found = (each.find(tag) for each in self.dialects if dialect in (None, each.name))
        return next(filter(None, found), None)

    def hint_for(self, name: str) -> str:
        return faults.nearest(name, [*self._usual.classes, "Abort", "EngineDead"])

    def node_named(self, name: str) -> Node:
        """Raises CaptureError if no struct has that name."""
        if name == "Abort":
            return ABORT_RIDS
        cls = self.find(name)
        if cls is None:
            raise CaptureError(f"unknown type {quoted(name)}{self.hint_for(name)}")
        return cls.__wire__.node

    def is_own_protocol(self, frames: Sequence[bytes]) -> bool:
        """Return whether the user's classes are no engine's, and one of them reads this message."""
        own, message = self._own, CapturedMessage(frames)
        return own is not None and own.claims(message) and self.dialect_of(message) is own

    def decode_quickly(self, message: CapturedMessage) -> Any:
        """Decode a usual message of the fallback in one native call. Return None for any other."""
        frames = message.frames
        if self._has_classes or message.type_name is not None or not frames:
            return None
        if self._heard and message.address in self._heard:
            return None
        if self._unknown_tags and shapes.peek_tag(frames[-1]) in self._unknown_tags:
            return None
        return self.fallback.decode_quickly(frames)

    def dialect_of(self, message: CapturedMessage) -> Dialect:
        """Go by the message itself or, if it could be anybody's, by earlier ones at its address."""
        dialect = self._claimant(message)
        if dialect is self.fallback:
            self._heard.pop(message.address, None)
        elif dialect and message.socket is not None and len(self._heard) < _MOST_REMEMBERED:
            self._heard[message.address] = dialect
        if self._own is not None:
            # The fallback has the user's tagged classes too, and pairs those that it claims.
            tag = shapes.peek_tag(shapes.payload_of(message.frames)) or ""
            is_paired = dialect is self.fallback and dialect.find(tag) is not None
            if self._own.claims(message) if dialect else self._own.choose(message):
                return self.fallback if is_paired else self._own
        if dialect is None and message.socket in _OWN_SOCKETS:
            dialect = self._heard.get(message.address)
        dialect = dialect or self._usual
        if message.schema is not None and not dialect.is_exact:
            recorded = self._dialect_with(message.schema)
            return recorded if recorded and recorded.name == dialect.name else dialect
        return dialect

    def decode(self, message: CapturedMessage, dialect: Dialect | None = None) -> Decoded:
        dialect = dialect or self.dialect_of(message)
        if dialect is not self.fallback and message.type_name is None:
            value = dialect.decode_quickly(message.frames)
            if value is not None:
                return Decoded(value.tag(), value, None)
        if len(message.frames) == 1 and message.frames[0] == ENGINE_CORE_DEAD:
            return Decoded("EngineDead", EngineDead(), None)
        if signal := dialect.signal_in(message) or replay_signal(message.frames):
            return Decoded(type(signal).__name__, signal, None)
        decoded = self._decode_as(message, dialect, *self._first_choice(message, dialect))
        if decoded.error is not None:
            for outline in dialect.outlines(decoded.tag):
                with contextlib.suppress(DecodeError):
                    value = outline.decode_frames(payload_frames(message.frames))
                    return Decoded(decoded.tag, value, None)
        return decoded

    def choose(self, message: CapturedMessage, dialect: Dialect | None = None) -> tuple[str, Node]:
        """Return the name of a message's type, and the plan that `decode` reads it with."""
        dialect = dialect or self.dialect_of(message)
        tag, node = self._first_choice(message, dialect)
        value = self.decode(message, dialect).value if dialect.outlines(tag) else None
        return tag, value.__wire__.node if isinstance(value, Wire) else node

    def _claimant(self, message: CapturedMessage) -> Dialect | None:
        claimant = next((each for each in self._engines if each.claims(message)), None)
        payload = shapes.payload_of(message.frames)
        if handshake_name(payload) is not None:
            return next((each for each in self._engines if each.is_sure_of(payload)), claimant)
        return claimant or next((each for each in self._engines if each.signal_in(message)), None)

    def _dialect_with(self, schema: "Schema") -> Dialect | None:
        """The schema is kept beside its dialect, so that no other object gets its id."""
        if id(schema) not in self._by_schema and len(self._by_schema) < _MOST_REMEMBERED:
            try:
                classes = schema.classes()
            except WireError:
                classes = {}
            engine = _engine_of(classes)
            self._by_schema[id(schema)] = schema, engine(classes) if engine else None
        return self._by_schema.get(id(schema), (schema, None))[1]

    def _first_choice(self, message: CapturedMessage, dialect: Dialect) -> tuple[str, Node]:
        payload, name = shapes.payload_of(message.frames), message.type_name
        if name == "Abort":
            return name, ABORT_RIDS
        if name is not None and (cls := dialect.find(name) or self.find(name)):
            return name, cls.__wire__.node
        if is_pickle(payload):
            return PICKLE, self.fallback.tagged
        has_abort_byte = shapes.type_byte_of(message.frames) == ABORT
        is_abort = has_abort_byte or (message.socket is None and self._is_abort(payload))
        if is_abort and ABORT in dialect.TYPE_BYTES:
            return "Abort", ABORT_RIDS
        chosen = dialect.choose(message) or self.fallback.choose(message)
        return chosen or (UNREADABLE, self.fallback.tagged)

    def _decode_as(
        self, message: CapturedMessage, dialect: Dialect, tag: str, node: Node
    ) -> Decoded:
        frames, type_byte = payload_frames(message.frames), shapes.type_byte_of(message.frames)
        payload, is_tagged = frames[0] if frames else b"", node is self.fallback.tagged
        known_error = self._unknown_tags.get(tag) if is_tagged else None
        if known_error is not None and shapes.is_one_value(payload):
            head = read_head(payload, 0)
            if head is not None and head.body == known_error.offset:
                return Decoded(tag, None, known_error)
        try:
            if type_byte and dialect.TYPE_BYTES and type_byte not in dialect.TYPE_BYTES:
                reason = f"expected a type byte from 00 to 03, got {type_byte.hex()}"
                raise faults.placed(DecodeError, ["request"], reason)
            value = payloads.decode_frames(backends.active, node, frames, DEFAULT_LIMITS)
            judge = self.fallback if is_tagged else dialect
            if type_byte and (objection := judge.objection_to_type_byte(type_byte, tag)):
                raise faults.placed(DecodeError, [tag], objection)
        except DecodeError as error:
            for each in self._engines:
                each.advise(error, payload)
            if tag == UNREADABLE and shapes.is_container(payload) and shapes.is_one_value(payload):
                error.args = (f"{error}; name an untagged struct with --type",)
            is_unknown = isinstance(error, UnknownTagError) and len(error.path) == 1
            if is_unknown and is_tagged and len(self._unknown_tags) < _MOST_REMEMBERED:
                self._unknown_tags[tag] = error
            return Decoded(tag, None, error.with_traceback(None))
        return Decoded(tag, Abort(value) if node is ABORT_RIDS else value, None)

    def _is_abort(self, payload: bytes) -> bool:
        """A bare list of strings is an abort, unless the first looks like a tag."""
        tag = shapes.peek_tag(payload)
        if tag is None:
            return payload == b"\x90"
        if self.fallback.find(tag) or shapes.is_class_name(tag):
            return False
        try:
            return all(type(item) is str for item in raw_value(payload))
        except DecodeError:
            return False


def _engine_of(classes: Mapping[str, type[Wire]]) -> type[Dialect] | None:
    return next((each for each in recognition.DIALECTS if each.TELLING_CLASS in classes), None)
