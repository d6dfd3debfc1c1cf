"""Decodes a captured message, working out which struct it is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ts_wire.capture.dialects import recognition
from ts_wire.capture.message import CapturedMessage, CaptureError
from ts_wire.codec import backends, faults, payloads, plan
from ts_wire.codec.formats import Format, is_pickle, read_head
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.plan import Kind, Node
from ts_wire.errors import DecodeError, UnknownTagError
from ts_wire.frames import ABORT, ABORT_RIDS, ADD, ENCODE, ENGINE_CORE_DEAD, Abort, EngineDead
from ts_wire.messages.catalog import STRUCTS
from ts_wire.text import quoted
from ts_wire.wire import Message, Wire

PICKLE, UNREADABLE = "(pickle)", "(unreadable)"
_TAG_OF_TYPE_BYTE = {ADD: "TokenizedGenerateReqInput", ENCODE: "EncodeRequest"}
_MOST_UNKNOWN_TAGS = 1024
_GATEWAY_LINK = (
    "ControlCall",
    "ReadyMessage",
    "HandshakeInitMessage",
    "EngineCoreReadyResponse",
)


class Decoded(NamedTuple):
    """Either `value` or `error`."""

    tag: str
    value: Any
    error: DecodeError | None


def payload_frames(frames: Sequence[bytes]) -> Sequence[bytes]:
    """Return the frames without the type byte. No payload is one byte long and has frames."""
    return frames[1:] if len(frames) > 1 and len(frames[0]) == 1 else frames


def raw_value(payload: bytes) -> Any:
    """Return a payload's structure, without names.

    Raises:
        DecodeError: It is not one msgpack value.
    """
    return payloads.decode_payload(backends.active, plan.ANY, payload, None, DEFAULT_LIMITS)


def plain_name(tag: str) -> str:
    """Return our name for a handshake struct that a schema calls by the engine's."""
    return tag[4:] if tag.startswith("Wire") and tag[4:] in _GATEWAY_LINK else tag


class Catalog:
    """The classes to decode with: ts_wire's, or those of a schema."""

    def __init__(self, classes: Mapping[str, type[Wire]] | None = None) -> None:
        self.is_built_in = classes is None
        # Finding the nearest known tag takes as long as reading dozens of messages.
        self.unknown_tags: dict[str | None, DecodeError] = {}
        if classes is None:
            self.classes, self.tagged = dict(STRUCTS), Message.__wire__.node
            return
        # An engine's source gives the handshake's structs a prefix, or lacks them.
        self.classes = {name: classes.get(f"Wire{name}", STRUCTS[name]) for name in _GATEWAY_LINK}
        self.classes |= classes
        declarations = dict.fromkeys(cls.__wire__ for cls in classes.values())
        tagged = tuple(each for each in declarations if each.layout == "tagged")
        self.tagged = Node(Kind.TAGGED, "Message", declarations=tagged).accepting(Format.ARRAY)

    def find(self, tag: str) -> type[Wire] | None:
        variant = self.tagged.find_variant(tag)
        return self.classes.get(tag) if variant is None else variant.cls

    def node_named(self, name: str) -> Node:
        """Raises CaptureError if no struct has that name."""
        if name == "Abort":
            return ABORT_RIDS
        cls = self.find(name)
        if cls is None:
            nearest = faults.nearest(name, [*self.classes, "Abort"])
            raise CaptureError(f"unknown type {quoted(name)}{nearest}")
        return cls.__wire__.node

    def decode(self, message: CapturedMessage) -> Decoded:
        frames = payload_frames(message.frames)
        type_byte = message.frames[0] if frames is not message.frames else None
        payload = frames[0] if frames else b""
        if payload == ENGINE_CORE_DEAD and len(message.frames) == 1:
            return Decoded("EngineDead", EngineDead(), None)
        tag, node = self.choose(message)
        known_error = self.unknown_tags.get(tag) if node is self.tagged else None
        if known_error is not None and recognition.is_one_value(payload):
            head = read_head(payload, 0)
            if head is not None and head.body == known_error.offset:
                return Decoded(tag, None, known_error)
        try:
            if type_byte is not None and type_byte not in recognition.TYPE_BYTES:
                reason = f"expected a type byte from 00 to 03, got {type_byte.hex()}"
                raise faults.placed(DecodeError, ["request"], reason)
            value = payloads.decode_frames(backends.active, node, frames, DEFAULT_LIMITS)
            if type_byte is not None and _TAG_OF_TYPE_BYTE.get(type_byte, tag) != tag:
                reason = f"type byte {type_byte.hex()} announces {_TAG_OF_TYPE_BYTE[type_byte]}"
                raise faults.placed(DecodeError, [tag], reason)
        except DecodeError as error:
            if tag == UNREADABLE and _is_whole_container(payload):
                error.args = (f"{error}; name an untagged struct with --type",)
            is_unknown = isinstance(error, UnknownTagError) and len(error.path) == 1
            if is_unknown and node is self.tagged and len(self.unknown_tags) < _MOST_UNKNOWN_TAGS:
                self.unknown_tags[tag] = error
            return Decoded(tag, None, error.with_traceback(None))
        return Decoded(tag, Abort(value) if node is ABORT_RIDS else value, None)

    def choose(self, message: CapturedMessage) -> tuple[str, Node]:
        """Return the name of a message's type, and the plan to read its payload with."""
        frames, name = payload_frames(message.frames), message.type_name
        payload = frames[0] if frames else b""
        has_abort_byte = frames is not message.frames and message.frames[0] == ABORT
        if name is not None and (name == "Abort" or self.find(name)):
            return name, self.node_named(name)
        if is_pickle(payload):
            return PICKLE, self.tagged
        tag = recognition.peek_tag(payload)
        if has_abort_byte or (message.socket is None and self._is_abort(tag, payload)):
            return "Abort", ABORT_RIDS
        if tag is not None:
            return tag, self.tagged
        if recognition.is_call(payload):
            name = "ControlCall"
        else:
            name = recognition.handshake_name(payload) or _handshake_step(message)
        return (UNREADABLE, self.tagged) if name is None else (name, self.node_named(name))

    def _is_abort(self, tag: str | None, payload: bytes) -> bool:
        """A bare list of strings is an abort, unless the first looks like a tag."""
        if tag is None:
            return payload == b"\x90"
        if self.find(tag) or recognition.is_class_name(tag):
            return False
        try:
            return all(type(item) is str for item in raw_value(payload))
        except DecodeError:
            return False


def _is_whole_container(payload: bytes) -> bool:
    return recognition.is_container(payload) and recognition.is_one_value(payload)


def _handshake_step(message: CapturedMessage) -> str | None:
    """Name a map that lacks its telling keys by where it was sent."""
    if message.socket == "handshake":
        return "HandshakeInitMessage" if message.sender == "frontend" else "ReadyMessage"
    if (message.socket, message.sender) == ("input", "engine"):
        return "EngineCoreReadyResponse"
    return None
