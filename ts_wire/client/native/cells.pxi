# Single msgpack values in a batch's bytes. A value is *plain* if it is nil, a bool, an int from 0 to
# 2**32 - 1, a 64-bit float, an ASCII string, an empty map, or an array of those. A plain value of a
# kind that its field takes is valid, so it needs no decoder.

from cpython.float cimport PyFloat_FromDouble
from cpython.list cimport PyList_New
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from ts_wire.codec.formats import FIRST_BYTES, Format
from ts_wire.codec.plan import Kind

cdef extern from "objects.h":
    bint is_ascii(const uint8_t* text, Py_ssize_t size) noexcept
    object new_ascii(const uint8_t* text, Py_ssize_t size)
    uint64_t load_big_endian(const uint8_t* at) noexcept
    double double_of_bits(uint64_t bits) noexcept

# The kinds of value, as bits, since a field may take several.
cdef enum:
    NIL = 1
    BOOL = 2
    NATURAL = 4
    DOUBLE = 8
    TEXT = 16
    ARRAY = 32
    MAP = 64

# What a first byte says: the value's kind, the size of its header, and either the size of the
# length in that header, or the length itself. `simple_kind` is the kind again if the byte leaves
# nothing to check, as for a number or an empty array, and else 0.
cdef struct Head:
    uint8_t kind, simple_kind, size, width, length

cdef Head heads[256]
# For each format: its kind of plain value, and the kind of node that reads it without converting.
cdef dict PLAIN_FORMATS = {
    Format.NIL: (NIL, Kind.NIL),
    Format.BOOL: (BOOL, Kind.BOOL),
    Format.INT: (NATURAL, Kind.INT),
    Format.FLOAT: (DOUBLE, Kind.FLOAT),
    Format.STR: (TEXT, Kind.STR),
    Format.ARRAY: (ARRAY, Kind.LIST),
    Format.MAP: (MAP, Kind.DICT),
}


cdef fill_heads():
    for byte, (format, width, length) in enumerate(FIRST_BYTES):
        # These are the 32-bit float, the 64-bit natural and the signed ints.
        is_rare = byte == 0xCA or 0xCF <= byte <= 0xD3 or byte >= 0xE0
        kind = PLAIN_FORMATS[format][0] if format in PLAIN_FORMATS and not is_rare else 0
        is_simple = not (width or (length and kind & (TEXT | ARRAY | MAP)))
        heads[byte] = Head(kind, kind * is_simple, 1 + width + (format is Format.EXT), width, length)


fill_heads()


def plain_kinds(node):
    """Return the kinds that a type takes, then those that its items take, and so on."""
    kinds, of_items = 0, []
    for format, reader in node.by_format.items():
        kind, node_kind = PLAIN_FORMATS.get(format, (0, None))
        if reader.kind is node_kind and reader.constraints is None and reader.base is None:
            kinds |= kind
            if kind == ARRAY and reader.items[0].kind is not Kind.ANY:
                of_items = plain_kinds(reader.items[0])
    return [kinds, *of_items]


cdef inline int64_t big_endian(const uint8_t* at, int size) noexcept:
    cdef int64_t value = 0
    cdef int index
    for index in range(size):
        value = value << 8 | at[index]
    return value


cdef inline int64_t length_at(const uint8_t* at) noexcept:
    """The items of an array, the entries of a map, or the bytes after any other header."""
    return big_endian(at + 1, heads[at[0]].width) + heads[at[0]].length


cdef inline bint starts_with(const uint8_t* at, const uint8_t* end, int kinds) noexcept:
    """Whether the whole header of one of these kinds is there."""
    return at < end and heads[at[0]].kind & kinds and heads[at[0]].size <= end - at


cdef inline const uint8_t* past_single(const uint8_t* at, const uint8_t* end, int kinds) noexcept:
    """Return the end of a plain value that holds no others, or NULL."""
    if at < end and heads[at[0]].simple_kind & kinds and heads[at[0]].length < end - at:
        return at + 1 + heads[at[0]].length
    if not starts_with(at, end, kinds):
        return NULL
    cdef int kind = heads[at[0]].kind
    cdef int64_t length = length_at(at)
    at += heads[at[0]].size
    if length > (0 if kind & (ARRAY | MAP) else end - at):
        return NULL
    if kind == TEXT and not is_ascii(at, length):
        return NULL
    return at + length


cdef inline const uint8_t* past_plain(
    const uint8_t* at, const uint8_t* end, int kinds, int item_kinds
) noexcept:
    """Return the end of a plain value of one of these kinds, or NULL."""
    if not starts_with(at, end, kinds & ARRAY):
        return past_single(at, end, kinds)
    cdef int64_t left = length_at(at)
    at += heads[at[0]].size
    while left and at != NULL:
        at, left = past_single(at, end, item_kinds), left - 1
    return at


cdef const uint8_t* past_any(const uint8_t* at, const uint8_t* end) noexcept:
    """Return the end of any value, valid or not, or NULL if the bytes end before it does."""
    cdef int64_t left = 1, length
    cdef Head head
    while left:
        if at == end or heads[at[0]].size > end - at:
            return NULL
        head, length = heads[at[0]], length_at(at)
        at, left = at + head.size, left - 1
        if head.kind & (ARRAY | MAP):
            left += length if head.kind == ARRAY else 2 * length
        elif length > end - at:
            return NULL
        else:
            at += length
    return at


cdef inline int put_single(PyObject** place, const uint8_t* at) except -1:
    """Store the value at `at`, which was found plain, and is no map. An array is an empty one."""
    cdef Head head = heads[at[0]]
    cdef int64_t number
    if head.kind == NATURAL:
        number = big_endian(at + 1, head.length) if head.length else at[0]
        if place[0] != NULL and natural(place[0]) == number:
            return 0
        value = number
    elif head.kind == DOUBLE:
        value = PyFloat_FromDouble(double_of_bits(load_big_endian(at + 1)))
    elif head.kind == TEXT:
        value = new_ascii(at + head.size, length_at(at)) if length_at(at) else ""
    elif head.kind == ARRAY:
        value = []
    else:
        value = None if head.kind == NIL else at[0] == 0xC3
    put(place, <PyObject*>value)
    return 0


cdef inline int put_plain(PyObject** place, const uint8_t* at) except -1:
    """As `put_single`, for an array too. The list that is there is refilled if nobody else has it."""
    if heads[at[0]].kind != ARRAY:
        return put_single(place, at)
    cdef Py_ssize_t index, count = length_at(at)
    if place[0] == NULL or list_size(place[0]) != count or Py_REFCNT(place[0]) != 1:
        fresh = PyList_New(count)
        # Numbers cannot be part of a cycle, and to look at them costs the collector much time.
        PyObject_GC_UnTrack(<PyObject*>fresh)
        put(place, <PyObject*>fresh)
    held = <object>place[0]
    at += heads[at[0]].size
    for index in range(count):
        put_single(&PySequence_Fast_ITEMS(<PyObject*>held)[index], at)
        at += heads[at[0]].size + length_at(at)
    return 0
