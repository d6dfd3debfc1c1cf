"""Reading from pipes and files whose own length fields cannot be trusted."""

from typing import BinaryIO

CHUNK = 1 << 20


def read_up_to(stream: BinaryIO, size: int) -> bytes:
    """Read `size` bytes, or all that is left, allocating only for what is really there."""
    chunks = []
    while size > 0 and (chunk := stream.read(min(size, CHUNK))):
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


def read_some(stream: BinaryIO) -> bytes:
    """Read a chunk, without waiting for a pipe to fill it."""
    chunk: bytes = getattr(stream, "read1", stream.read)(CHUNK)
    return chunk
