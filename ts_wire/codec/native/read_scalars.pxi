# The input, and the values that hold no others. Each reader starts at a byte of its own format.

cdef struct Reader:
    const uint8_t* at
    const uint8_t* end
    const uint8_t* start
    Py_ssize_t size  # from the value's first byte to the end
    PyObject* frames  # NULL if the payload came alone
    PyObject* coder  # the Decoding, if values are read as msgspec does; else NULL
    bint token_arrays
    int collector
    Walk walk

cdef struct FirstByte:
    uint8_t format
    uint8_t width  # of the length field
    uint8_t length  # where there is no such field

cdef FirstByte first_bytes[256]


cdef int load_first_bytes() except -1:
    for byte, (format, width, length) in enumerate(formats.FIRST_BYTES):
        first_bytes[<int>byte] = FirstByte(format, width, length)
    return 0


load_first_bytes()


# Most fields hold nil, false or true: by first byte, the bit that a type needs to take it.
cdef uint8_t constant_kinds[256]
constant_kinds[0xC0], constant_kinds[0xC2], constant_kinds[0xC3] = TAKES_NIL, TAKES_BOOL, TAKES_BOOL
cdef PyObject* constants[4]
constants[0], constants[2], constants[3] = Py_None, Py_False, Py_True


cdef inline uint64_t load_number(const uint8_t* at, Py_ssize_t width) noexcept:
    if width == 1:
        return at[0]
    if width == 2:
        return <uint64_t>at[0] << 8 | at[1]
    if width == 4:
        return <uint64_t>at[0] << 24 | <uint64_t>at[1] << 16 | <uint64_t>at[2] << 8 | at[3]
    return load_big_endian(at)


cdef enum:
    COLLECTOR_UNTOUCHED, COLLECTOR_HELD, COLLECTOR_LEFT_ALONE


cdef inline void hold_collector(Reader* r) noexcept:
    """Put collections off until the message is whole, as Python itself does from 3.12 on."""
    if r.collector == COLLECTOR_UNTOUCHED:
        r.collector = COLLECTOR_HELD if pause_collector() else COLLECTOR_LEFT_ALONE


cdef inline void leave_c(Reader* r) noexcept:
    """Call before any Python code runs, so that no other code ever sees the collector held."""
    if unlikely(r.collector == COLLECTOR_HELD):
        PyGC_Enable()
    r.collector = COLLECTOR_LEFT_ALONE


cdef object input_of(Reader* r):
    leave_c(r)
    return byte_view(<object>r.walk.source)


cdef int cut_off(Reader* r) except -1:
    cdef Py_ssize_t offset = r.at - r.start
    return fail(&r.walk, faults.cut_off(input_of(r), offset), offset)


cdef int unexpected(Reader* r, Op* op, const uint8_t* at) except -1:
    cdef Py_ssize_t offset = at - r.start
    return fail(&r.walk, faults.unexpected(<object>op.node, input_of(r), offset), offset)


cdef inline int next_format(Reader* r) except -1:
    if unlikely(r.at >= r.end):
        cut_off(r)
    return first_bytes[r.at[0]].format


cdef inline const uint8_t* skip_scalar(Reader* r, Py_ssize_t code_size) except NULL:
    """Move past the value, and return where its body starts. An ext has a code before the body."""
    cdef FirstByte first = first_bytes[r.at[0]]
    cdef Py_ssize_t header = 1 + first.width + code_size, left = r.end - r.at
    cdef uint64_t length = first.length
    if unlikely(header > left):
        cut_off(r)
    if first.width:
        length = load_number(r.at + 1, first.width)
    if unlikely(length > <uint64_t>(left - header)):
        cut_off(r)
    cdef const uint8_t* body = r.at + header
    r.at = body + length
    return body


cdef inline int64_t signed_body(const uint8_t* body, Py_ssize_t width) noexcept:
    cdef uint64_t sign = 1ULL << (8 * width - 1)
    return <int64_t>((load_number(body, width) ^ sign) - sign)


cdef PyObject* read_int(Reader* r, Op* op) except NULL:
    cdef uint8_t first = r.at[0]
    cdef const uint8_t* body = r.at
    if likely(natural_sizes[first] and r.end - r.at >= 8):
        r.at += natural_sizes[first]
        return natural_object(natural_at(body))
    body = skip_scalar(r, 0)
    if first < 0x80:
        return natural_object(first)
    if first >= 0xE0:
        return PyLong_FromLongLong(<int8_t>first)
    if first < 0xCF:
        return natural_object(load_number(body, r.at - body))
    if first == 0xCF:
        return PyLong_FromUnsignedLongLong(load_big_endian(body))
    return PyLong_FromLongLong(signed_body(body, r.at - body))


cdef PyObject* read_float(Reader* r, Op* op) except NULL:
    cdef uint8_t first = r.at[0]
    if likely(first == 0xCB):
        return PyFloat_FromDouble(double_of_bits(load_big_endian(skip_scalar(r, 0))))
    if first == 0xCA:
        return PyFloat_FromDouble(float_of_bits(<uint32_t>load_number(skip_scalar(r, 0), 4)))
    return owned(float(adopt(read_int(r, op))))


cdef PyObject* read_str(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cdef const uint8_t* body = skip_scalar(r, 0)
    if likely(r.at - body <= LONGEST_CACHED_STRING and is_ascii(body, r.at - body)):
        return new_ascii(body, r.at - body)
    return decode_utf8(r, at, body)


cdef PyObject* read_key(Reader* r, Op* op) except NULL:
    """Read a map's key. A cached str has its hash already."""
    cdef Py_ssize_t misses = 0
    cdef const uint8_t* at = r.at
    if next_format(r) != F_STR or not op.takes & TAKES_STR:
        return read_value(r, op)
    cdef const uint8_t* body = skip_scalar(r, 0)
    cdef PyObject* key = NULL
    if likely(r.at - body <= LONGEST_CACHED_STRING):
        key = cached_ascii(cached_keys, KEY_BITS, body, r.at - body, &misses)
    return key if likely(key != NULL) else decode_utf8(r, at, body)


cdef PyObject* decode_utf8(Reader* r, const uint8_t* at, const uint8_t* body) except NULL:
    try:
        return PyUnicode_DecodeUTF8(<const char*>body, r.at - body, NULL)
    except UnicodeDecodeError as error:
        leave_c(r)
        fail(&r.walk, faults.invalid_utf8(error, body - r.start), at - r.start)


cdef PyObject* read_bytes(Reader* r, Op* op) except NULL:
    cdef const uint8_t* body = skip_scalar(r, 0)
    return PyBytes_FromStringAndSize(<const char*>body, r.at - body)


cdef PyObject* skip_value(Reader* r, Op* op) except NULL:
    """Move past any value, and look at nothing but its headers."""
    cdef uint64_t pending = 1
    cdef FirstByte first
    while pending:
        pending -= 1
        if unlikely(next_format(r) == F_INVALID):
            unexpected(r, &RAW.op, r.at)
        first = first_bytes[r.at[0]]
        if first.format != F_ARRAY and first.format != F_MAP:
            skip_scalar(r, first.format == F_EXT)
            continue
        if unlikely(first.width >= r.end - r.at):
            cut_off(r)
        pending += (load_number(r.at + 1, first.width) if first.width else first.length) << (first.format == F_MAP)
        r.at += 1 + first.width
    return new_reference(Py_None)


cdef inline int skip(Reader* r) except -1:
    release(skip_value(r, NULL))
    return 0


cdef PyObject* read_choice(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    value = adopt(read_str(r, op) if first_bytes[at[0]].format == F_STR else read_int(r, op))
    choice = (<Compiled>op.owner).choices.get(value, missing)
    if unlikely(choice is missing):
        leave_c(r)
        choice = refinements.choose(<object>op.node, value)
    if choice is missing:
        unexpected(r, op, at)
    return owned(choice)
