"""The frames of one ZMQ message."""

from collections.abc import Sequence
from typing import TypeAlias

Frames: TypeAlias = list[bytes]


def snapshot(frames: Sequence[bytes | memoryview]) -> Frames:
    """Copy tensor frames, which are views of memory that the caller may overwrite."""
    return list(map(bytes, frames))


def size_of(frames: Frames) -> int:
    return sum(map(len, frames))
