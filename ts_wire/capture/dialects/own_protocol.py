"""A protocol of the user's own, of which nothing is known but its classes.

Its messages need not have a tag, so each class is tried in turn. They mean nothing to the observer.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.dialect import Dialect, Translator, handshake_name
from ts_wire.capture.dialects.fields import structs_in
from ts_wire.capture.message import CapturedMessage
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.formats import read_head
from ts_wire.codec.plan import Node
from ts_wire.errors import DecodeError
from ts_wire.wire import Wire


class _Trial(NamedTuple):
    """How well a class reads a message. The greater of two is the better."""

    decodes: bool
    # If it decodes, minus the number of fields that it does not know. If not, how far it got.
    merit: int


def _has_tag(cls: type[Wire]) -> bool:
    """A class from a schema may hold its tag in its first field, which then has one value."""
    first = struct_of(cls.__wire__).fields[:1]
    return cls.__wire__.wire_tag is not None or any(len(each.node.choices) == 1 for each in first)


class OwnProtocol(Dialect):
    name = "schema"
    IS_NAMED_IN_JSON = False

    def __init__(self, classes: Mapping[str, type[Wire]]) -> None:
        super().__init__(classes, is_exact=True)
        self._classes = classes
        # A struct that only others hold might accept a broken message, if its fields are optional.
        held = {each for cls in classes.values() for each in structs_in(cls) if each is not cls}
        self._candidates = [
            cls
            for position, cls in enumerate(dict.fromkeys(classes.values()))
            if position == 0 or cls not in held or _has_tag(cls)
        ]

    @property
    def classes(self) -> Mapping[str, type[Wire]]:
        return self._classes

    def claims(self, message: CapturedMessage) -> bool:
        return self._best(message.frames)[0].decodes

    def choose(self, message: CapturedMessage) -> tuple[str, Node] | None:
        """A broken message is the class's that reads furthest, unless it names its type."""
        (decodes, merit), cls = self._best(message.frames)
        payload = shapes.payload_of(message.frames)
        tag = shapes.peek_tag(payload) or ""
        is_named = tag in self._classes or shapes.is_class_name(tag) or handshake_name(payload)
        if cls is None or not (decodes or (merit > 1 and not is_named)):
            return None
        return cls.tag(), cls.__wire__.node

    def translator(self, tag: str, cls: type) -> Translator | None:
        return None

    def _best(self, frames: Sequence[bytes]) -> tuple[_Trial, type[Wire] | None]:
        best: tuple[_Trial, type[Wire] | None] = _Trial(False, -1), None
        frames = shapes.payload_frames(frames)
        for cls in self._candidates if frames else ():
            try:
                unknown = cls.decode_frames(frames).unknown_fields
                surplus = len(unknown.trailing) + len(unknown.named) if unknown else 0
                # A map whose fields all have defaults would otherwise fit any other map.
                head = read_head(frames[0], 0)
                shares_no_key = unknown and unknown.named and head and head.length == surplus
                trial = _Trial(False, 0) if shares_no_key else _Trial(True, -surplus)
            except DecodeError as error:
                trial = _Trial(False, (error.offset or 0) + len(error.path) - 1)
            if trial == (True, 0):
                return trial, cls
            if trial > best[0]:
                best = trial, cls
        return best
