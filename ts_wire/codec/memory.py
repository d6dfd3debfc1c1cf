"""Estimates the memory that a value would decode to, from its bytes alone.

One byte can stand for an empty map, which takes Python 64 and more. So before a large payload is
decoded, one pass over its headers adds up a cost for each value, and builds nothing. The costs are
rounded up: an array's covers the struct that it may become, and any value's covers a number. The
text of strings and the bytes of bins are left out, since `Limits.max_bytes` bounds those.
"""

import re

from ts_wire.codec.formats import FIRST_BYTES, Format
from ts_wire.codec.limits import Limits

# Each item of an array, and each key and each value of a map.
VALUE_COST = 40
# On top of that: each entry of a map, and each value of these formats.
ENTRY_COST = 176
OBJECT_COSTS = {Format.STR: 56, Format.BIN: 56, Format.ARRAY: 256, Format.MAP: 256, Format.EXT: 256}
MOST_COST_PER_BYTE = VALUE_COST + ENTRY_COST // 2 + max(OBJECT_COSTS.values())

_VALUES_EACH = {Format.ARRAY: 1, Format.MAP: 2}
_ITEM_COSTS = {Format.ARRAY: VALUE_COST, Format.MAP: 2 * VALUE_COST + ENTRY_COST}
# By first byte: the sizes of the header and of its length field, the length if that is fixed, the
# object's cost, and for a container how many values and what cost each unit of the length adds.
_HEADERS = [
    (
        1 + width + (1 if format is Format.EXT else 0),
        width,
        length,
        OBJECT_COSTS.get(format, 0),
        _VALUES_EACH.get(format, 0),
        _ITEM_COSTS.get(format, 0),
    )
    for format, width, length in FIRST_BYTES
]
# By first byte, the size of a value that costs no more than VALUE_COST, or else 0.
_PLAIN_SIZES = [
    1 + length if format in (Format.NIL, Format.BOOL, Format.INT, Format.FLOAT) else 0
    for format, _, length in FIRST_BYTES
]
_INVALID = 0xC1
# Values and headers of one byte. A long run of them is counted in one go.
_ONE_BYTE_RUN = re.compile(rb"[\x00-\xa0\xc0\xc2\xc3\xe0-\xff]{64,}")
_LONGEST_RUN = 1 << 16
_MOST_VALUES_OF_ONE_BYTE = 30
_BYTES_BETWEEN_TRIES = 128


def exceeds_memory(data: memoryview, start: int, limits: Limits) -> bool:
    """Return whether the value at `start` costs more than `limits.max_memory`.

    The count ends where the bytes stop being msgpack or announce too many values, since decoding
    gets no further either.
    """
    at, end, limit = start, len(data), limits.max_memory
    if (end - start) * MOST_COST_PER_BYTE <= limit:
        return False
    cost, pending, announced = 0, 1, 0
    most_values = min(end - start, limits.max_values)
    next_try = start
    while pending and at < end:
        if at >= next_try:
            # A run this short cannot pass the value's end, nor announce more than the bytes left.
            stop = min(at + pending, at + _LONGEST_RUN, end - _MOST_VALUES_OF_ONE_BYTE)
            size, values, run_cost = _count_run(data, at, stop)
            if size and announced + values <= most_values:
                at, pending, announced = at + size, pending - size + values, announced + values
                cost += run_cost
                if cost > limit:
                    return True
                continue
            next_try = at + max(size, _BYTES_BETWEEN_TRIES)
        first = data[at]
        pending -= 1
        if size := _PLAIN_SIZES[first]:
            at += size
            continue
        header, width, length, object_cost, values_each, item_cost = _HEADERS[first]
        if width:
            length = int.from_bytes(data[at + 1 : at + 1 + width], "big")
        at += header
        if values_each:
            values = length * values_each
            pending += values
            announced += values
            if values > end - at or announced > most_values:
                return False
        else:
            at += length
            if at > end or first == _INVALID:
                return False
        cost += object_cost + length * item_cost
        if cost > limit:
            return True
    return False


def _count_run(data: memoryview, start: int, stop: int) -> tuple[int, int, int]:
    """Return the size of the run at `start`, how many values it announces, and their cost."""
    found = _ONE_BYTE_RUN.match(data, start, max(start, stop))
    run = bytes(found[0]) if found else b""
    values = cost = 0
    for first in set(run):
        _, _, length, object_cost, values_each, item_cost = _HEADERS[first]
        count = run.count(first)
        values += count * length * values_each
        cost += count * (object_cost + length * item_cost)
    return len(run), values, cost
