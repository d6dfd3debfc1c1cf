"""msgpack's formats: what a value's first bytes say about its kind and extent."""

import struct
from enum import IntEnum
from typing import NamedTuple

TENSOR_EXT_CODE = 3


class Format(IntEnum):
    NIL = 0
    BOOL = 1
    INT = 2
    FLOAT = 3
    STR = 4
    BIN = 5
    ARRAY = 6
    MAP = 7
    EXT = 8
    INVALID = 9


class Head(NamedTuple):
    """The start of a value.

    Attributes:
        body: The offset after the header. An extension's code is the byte before it.
        length: Items of an array, entries of a map, and bytes of any other value's body.
    """

    format: Format
    body: int
    length: int


def _first_bytes() -> list[tuple[Format, int, int]]:
    """For each first byte: the format, the width of its length field, and its fixed length."""
    table = [(Format.INT, 0, 0)] * 256
    for start, count, format in (0x80, 16, Format.MAP), (0x90, 16, Format.ARRAY):
        table[start : start + count] = [(format, 0, length) for length in range(count)]
    table[0xA0:0xC0] = [(Format.STR, 0, length) for length in range(32)]
    table[0xC0:0xE0] = [
        *[(format, 0, 0) for format in (Format.NIL, Format.INVALID, Format.BOOL, Format.BOOL)],
        *[(format, width, 0) for format in (Format.BIN, Format.EXT) for width in (1, 2, 4)],
        *[(Format.FLOAT, 0, length) for length in (4, 8)],
        *[(Format.INT, 0, length) for length in (1, 2, 4, 8) * 2],
        *[(Format.EXT, 0, length) for length in (1, 2, 4, 8, 16)],
        *[(Format.STR, width, 0) for width in (1, 2, 4)],
        *[(format, width, 0) for format in (Format.ARRAY, Format.MAP) for width in (2, 4)],
    ]
    return table


FIRST_BYTES = _first_bytes()


def read_head(data: memoryview | bytes, offset: int) -> Head | None:
    """Return the head of the value at `offset`, or None if the input ends inside the header."""
    if offset >= len(data):
        return None
    format, width, length = FIRST_BYTES[data[offset]]
    body = offset + 1 + width + (1 if format is Format.EXT else 0)
    if body > len(data):
        return None
    if width:
        length = int.from_bytes(data[offset + 1 : offset + 1 + width], "big")
    return Head(format, body, length)


_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + index: struct.Struct(f">x{code}") for index, code in enumerate("fdBHIQbhiq")}


def read_number(data: memoryview | bytes, offset: int) -> int | float | None:
    """Return the whole int, float, bool or nil at `offset`.

    `msgpack.unpackb` would do, but it takes 40 KB of the thread's stack.
    """
    first = data[offset]
    if first in _NUMBERS:
        number: int | float = _NUMBERS[first].unpack_from(data, offset)[0]
        return number
    return _CONSTANTS.get(first, first if first < 0x80 else first - 256)


def read_first_item(data: memoryview | bytes, fewest_items: int = 1) -> Head | None:
    """Return the head of a payload's first item, or None unless it is an array that long."""
    array = read_head(data, 0)
    if array is None or array.format is not Format.ARRAY or array.length < fewest_items:
        return None
    return read_head(data, array.body)


def is_pickle(data: memoryview | bytes) -> bool:
    """Tell a pickle of protocol 2 to 5 by its first and last bytes, without loading it."""
    return len(data) > 3 and data[0] == 0x80 and 2 <= data[1] <= 5 and data[-1] == ord(".")
