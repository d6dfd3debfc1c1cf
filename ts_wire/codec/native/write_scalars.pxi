# The output buffer, and the values that hold no others.

cdef enum:
    FIRST_CAPACITY = 4096
    LARGEST_SPARE = 2 << 20

cdef struct Writer:
    uint8_t* at
    uint8_t* end
    uint8_t* start
    bint wants_frames
    PyObject* frames  # owned; made when the first tensor turns up
    PyObject* coder  # the Encoding, while values are written as msgspec does; else NULL
    Walk walk

# One buffer is kept between calls. A writer takes it away, so threads and re-entry get their own.
cdef uint8_t* spare_buffer = NULL
cdef Py_ssize_t spare_capacity = 0


cdef inline void take_buffer(Writer* w) noexcept:
    global spare_buffer, spare_capacity
    w.start = w.at = w.end = spare_buffer
    if spare_buffer != NULL:
        w.end += spare_capacity
    spare_buffer = NULL


cdef inline void return_buffer(Writer* w) noexcept:
    global spare_buffer, spare_capacity
    if spare_buffer == NULL and w.end - w.start <= LARGEST_SPARE:
        spare_buffer, spare_capacity = w.start, w.end - w.start
    else:
        PyMem_Free(w.start)


cdef inline int reserve(Writer* w, Py_ssize_t size) except -1:
    if unlikely(w.end - w.at < size + SLACK):
        return grow(w, size + SLACK)
    return 0


cdef int grow(Writer* w, Py_ssize_t size) except -1:
    cdef Py_ssize_t used = w.at - w.start
    cdef Py_ssize_t capacity = used + size + (used + size) // 2 + FIRST_CAPACITY
    cdef uint8_t* start = <uint8_t*>PyMem_Realloc(w.start, capacity)
    if start == NULL:
        raise MemoryError
    w.start, w.at, w.end = start, start + used, start + capacity
    return 0


cdef inline uint8_t* store_prefixed(uint8_t* at, uint64_t first, uint64_t value, int width) noexcept:
    """Store a first byte and then the low `width` bytes of `value`, where `width` is at most 4."""
    store_big_endian(at, first << 56 | value << (64 - 8 * width) >> 8)
    return at + 1 + width


cdef inline uint8_t* store_count(uint8_t* at, Py_ssize_t count, bint is_map) noexcept:
    if likely(count < 16):
        at[0] = (0x80 if is_map else 0x90) | count
        return at + 1
    if count < 0x10000:
        return store_prefixed(at, 0xDE if is_map else 0xDC, count, 2)
    return store_prefixed(at, 0xDF if is_map else 0xDD, count, 4)


cdef inline uint8_t* store_length(uint8_t* at, uint8_t first, Py_ssize_t size) noexcept:
    """Store the header of a str, bin or ext, given the first byte of its narrowest form."""
    if size < 0x100:
        return store_prefixed(at, first, size, 1)
    if size < 0x10000:
        return store_prefixed(at, first + 1, size, 2)
    return store_prefixed(at, first + 2, size, 4)


cdef inline uint8_t* store_unsigned(uint8_t* at, uint64_t value) noexcept:
    return store_wide(at, 0xCF, value) if value >> 32 else store_natural(at, value)


cdef inline uint8_t* store_signed(uint8_t* at, int64_t value) noexcept:
    if value >= 0:
        return store_unsigned(at, value)
    if value >= -32:
        at[0] = <uint8_t>value
        return at + 1
    if value >= -0x80:
        return store_prefixed(at, 0xD0, value, 1)
    if value >= -0x8000:
        return store_prefixed(at, 0xD1, value, 2)
    if value >= -2147483648LL:
        return store_prefixed(at, 0xD2, value, 4)
    return store_wide(at, 0xD3, value)


cdef inline int write_raw(Writer* w, PyObject* packed) except -1:
    cdef Py_ssize_t size = size_of(packed)
    reserve(w, size)
    copy_bytes(w.at, <uint8_t*>PyBytes_AS_STRING(packed), size)
    w.at += size
    return 0


cdef int write_int(Writer* w, Op* op, PyObject* value) except -1:
    """Write an int, for which there is room."""
    cdef int overflow
    cdef int64_t signed_value = PyLong_AsLongLongAndOverflow(value, &overflow)
    if overflow == 0:
        w.at = store_signed(w.at, signed_value)
    else:
        number = adapted(w, op, <object>value)[1]  # refuses what is out of range
        w.at = store_unsigned(w.at, <uint64_t>number)
    return 0


cdef int check_room(Writer* w, Py_ssize_t size) except -1:
    if <uint64_t>size >> 32:
        fail(&w.walk, faults.too_long_for_msgpack(size), 0)
    if size >= LONG_VALUE and w.at - w.start + size > w.walk.bounds.max_bytes:
        fail(&w.walk, faults.too_large(<object>w.walk.limits), 0)
    return reserve(w, size)


cdef int write_str(Writer* w, value) except -1:
    cdef Py_ssize_t size = 0
    cdef const uint8_t* text = NULL
    try:
        text = <const uint8_t*>PyUnicode_AsUTF8AndSize(<PyObject*>value, &size)
    except UnicodeEncodeError as error:
        fail(&w.walk, faults.invalid_text(error), 0)
    check_room(w, size)
    if size < LONG_VALUE:
        w.at = store_short_str(w.at, text, size)
    else:
        w.at = store_length(w.at, 0xD9, size)
        memcpy(w.at, text, size)
        w.at += size
    return 0


cdef int write_binary(Writer* w, data, bint is_ext, int code) except -1:
    """Write a contiguous buffer as a bin, or as an ext with `code`."""
    cdef Py_buffer view
    cdef int power
    PyObject_GetBuffer(data, &view, PyBUF_C_CONTIGUOUS)
    try:
        check_room(w, view.len)
        for power in range(5 if is_ext else 0):
            if view.len == 1 << power:
                w.at[0] = 0xD4 + power
                w.at += 1
                break
        else:
            w.at = store_length(w.at, 0xC7 if is_ext else 0xC4, view.len)
        w.at[0] = <uint8_t>code
        w.at += is_ext
        copy_bytes(w.at, <uint8_t*>view.buf, view.len)
        w.at += view.len
    finally:
        PyBuffer_Release(&view)
    return 0
