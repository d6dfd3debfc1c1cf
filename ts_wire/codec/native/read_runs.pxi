# Tight loops that fill a list's leading items. Each returns how many it read, and stops at the
# first that needs the general path, or that lies too near the end to be loaded as a whole word.

cdef inline Py_ssize_t read_run(Reader* r, Op* op, PyObject** items, Py_ssize_t count) except -1:
    if op.run == INT_RUN:
        return load_ints(&r.at, r.end, items, count)
    if op.run == STR_RUN:
        return read_strs(r, items, count)
    if op.run == FLOAT_RUN:
        return load_floats(&r.at, r.end, items, count)
    cdef bint was_collecting = pause_collector()
    try:
        return read_rows(r, op.item.run, items, count)
    finally:
        resume_collector(was_collecting)


cdef inline Py_ssize_t load_ints(
    const uint8_t** cursor, const uint8_t* end, PyObject** items, Py_ssize_t count
) except -1:
    cdef const uint8_t* at = cursor[0]
    cdef Py_ssize_t index = 0, width
    while index < count and likely(end - at >= 8):
        if at[0] < 0x80:
            items[index] = natural_object(at[0])
            at += 1
        elif likely(0xCC <= at[0] <= 0xCE):
            width = 1 << (at[0] - 0xCC)
            items[index] = natural_object(load_big_endian(at) << 8 >> (64 - 8 * width))
            at += 1 + width
        else:
            break
        index += 1
    cursor[0] = at
    return index


cdef inline Py_ssize_t load_floats(
    const uint8_t** cursor, const uint8_t* end, PyObject** items, Py_ssize_t count
) except -1:
    cdef const uint8_t* at = cursor[0]
    cdef Py_ssize_t index = 0
    while index < count and likely(end - at >= 9 and at[0] == 0xCB):
        items[index] = PyFloat_FromDouble(double_of_bits(load_big_endian(at + 1)))
        at += 9
        index += 1
    cursor[0] = at
    return index


cdef Py_ssize_t read_strs(Reader* r, PyObject** items, Py_ssize_t count) except -1:
    cdef const uint8_t* at = r.at
    cdef const uint8_t* body
    cdef Py_ssize_t index = 0, size
    while index < count and likely(r.end - at >= 2):
        if at[0] >> 5 == 0xA0 >> 5:
            body, size = at + 1, at[0] & 31
        elif at[0] == 0xD9:
            body, size = at + 2, at[1]
        else:
            break
        if unlikely(size > LONGEST_CACHED_STRING or size > r.end - body):
            break
        items[index] = short_ascii(body, size)
        if unlikely(items[index] == NULL):
            break
        at = body + size
        index += 1
    r.at = at
    return index


cdef Py_ssize_t read_rows(Reader* r, int run, PyObject** rows, Py_ssize_t count) except -1:
    cdef const uint8_t* at = r.at
    cdef const uint8_t* row_end
    cdef Py_ssize_t index = 0, size, filled
    cdef Py_ssize_t most_values = min(r.walk.bounds.max_values, r.size), values = r.walk.values
    if r.walk.depth >= r.walk.bounds.max_depth:
        return 0
    while index < count and likely(at < r.end and at[0] >> 4 == 0x90 >> 4):
        size, row_end = at[0] & 15, at + 1
        if unlikely(values + size > most_values):
            break
        rows[index] = PyList_New(size)
        if run == INT_RUN:
            filled = load_ints(&row_end, r.end, list_items(rows[index]), size)
        else:
            filled = load_floats(&row_end, r.end, list_items(rows[index]), size)
        if unlikely(filled < size):
            release(rows[index])
            rows[index] = NULL
            break
        at = row_end
        values += size
        index += 1
    r.at, r.walk.values = at, values
    return index
