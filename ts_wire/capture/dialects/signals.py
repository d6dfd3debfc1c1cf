"""Messages that hold no msgpack, and say all that they mean by being sent."""

from collections.abc import Sequence
from typing import ClassVar

from ts_wire.capture.dialects.shapes import SEQUENCE_BYTES


class Signal:
    """A subclass's name is the message's tag, and `SAYS` is its summary."""

    SAYS: ClassVar[str]


class ReplayRequest(Signal):
    SAYS = "a subscriber asks for the KV events that it has missed"


class ReplayEnd(Signal):
    SAYS = "the replay of KV events is complete"


def replay_signal(frames: Sequence[bytes]) -> Signal | None:
    """A request is the first number to replay. The end has the number -1, and no batch."""
    if len(frames) == 2 and not frames[0] and len(frames[1]) == SEQUENCE_BYTES:
        return ReplayRequest() if frames[1].startswith(b"\0\0") else None
    is_end = len(frames) in (3, 4) and list(filter(None, frames)) == [b"\xff" * SEQUENCE_BYTES]
    return ReplayEnd() if is_end else None
