"""The frames of one ZMQ message."""

from typing import Any, TypeAlias

Frames: TypeAlias = list[bytes]


def snapshot(frames: list[Any]) -> Frames:
    """Return the list, with copies of its tensor frames: the caller may overwrite their memory."""
    for frame in frames:
        if type(frame) is not bytes:
            return list(map(bytes, frames))
    return frames


def size_of(frames: Frames) -> int:
    size = 0
    for frame in frames:
        size += len(frame)
    return size
