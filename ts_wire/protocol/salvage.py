"""What can still be read of a message that does not decode: enough to tell whom it concerns."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ts_wire.codec.formats import Format, read_head
from ts_wire.codec.limits import Limits
from ts_wire.errors import DecodeError
from ts_wire.streams import Decoder

# The message may have been refused for its size, and tags and ids are no containers.
_ONLY_SCALARS = Limits(max_values=1)


def first_two(frames: Sequence[bytes], limits: Limits = _ONLY_SCALARS) -> tuple[Any, Any]:
    """Return the payload's first items, such as a tag and an id. None stands for unreadable."""
    items: list[Any] = [None, None]
    head = read_head(frames[0], 0) if frames else None
    if head is not None and head.format is Format.ARRAY:
        decoder = Decoder(memoryview(frames[0])[head.body :], limits=limits)
        with contextlib.suppress(DecodeError):
            for index in range(min(head.length, 2)):
                items[index] = decoder.read()
    return items[0], items[1]
