# Tight loops that fill a list's leading items. Each returns how many it read, and stops at the
# first that needs the general path, or that lies too near the end to be loaded as a whole word.

cdef enum:
    MOST_PREFETCHED = 128
    # Once the cache has done this badly on a list, the rest of it is taken to be new as well.
    MOST_MISSES = 16 * MISS_WEIGHT


cdef Py_ssize_t read_run(Reader* r, Op* op, PyObject** items, Py_ssize_t count) except -1:
    if op.run == INT_RUN:
        return read_ids(r, items, count)
    if op.run == STR_RUN:
        return read_strs(r, items, count)
    if op.run == FLOAT_RUN:
        return load_floats(&r.at, r.end, items, count)
    if op.run == ROW_RUN:
        return read_rows(r, op.item.run, items, count)
    if op.run == ANY_RUN and r.at < r.end and natural_sizes[r.at[0]]:
        return read_ids(r, items, count)
    return load_constants(&r.at, r.end, op.item.takes, items, count)


cdef inline Py_ssize_t load_constants(
    const uint8_t** cursor, const uint8_t* end, int takes, PyObject** items, Py_ssize_t count
) noexcept:
    cdef const uint8_t* at = cursor[0]
    cdef Py_ssize_t index = 0
    while index < min(count, end - at) and takes & constant_kinds[at[index]]:
        items[index] = new_reference(constants[at[index] - 0xC0])
        index += 1
    cursor[0] = at + index
    return index


cdef inline Py_ssize_t load_ints(
    const uint8_t** cursor, const uint8_t* end, PyObject** items, Py_ssize_t count
) except -1:
    cdef const uint8_t* at = cursor[0]
    cdef Py_ssize_t index = 0, size
    while index < count and likely(end - at >= 8):
        size = natural_sizes[at[0]]
        if unlikely(size == 0):
            break
        items[index] = natural_object(natural_at(at))
        at += size
        index += 1
    cursor[0] = at
    return index


cdef inline Py_ssize_t read_ids(Reader* r, PyObject** items, Py_ssize_t count) except -1:
    cdef Py_ssize_t done = load_id_list(&r.at, r.end, items, count) if count > FEWEST_BATCHED_IDS else 0
    return done + load_ints(&r.at, r.end, items + done, count - done)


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
    cdef const uint8_t* end = r.end
    cdef const uint8_t* body
    cdef PyObject* text = NULL
    cdef Py_ssize_t index = 0, misses = 0, size, is_str8
    while index < count and likely(end - at >= 2):
        is_str8 = at[0] == 0xD9
        if unlikely(not (is_str8 | (at[0] >> 5 == 0xA0 >> 5))):
            break
        body, size = at + 1 + is_str8, at[is_str8] & (31 | -is_str8)
        if unlikely(size > end - body):
            break
        if misses >= MOST_MISSES or size > LONGEST_CACHED_STRING:
            text = new_ascii(body, size) if is_ascii(body, size) else NULL
        elif text != NULL and ascii_length(text) == size and same_bytes(ascii_body(text), body, size):
            retain(text)
        else:
            text = cached_ascii(cached_items, ITEM_BITS, body, size, &misses)
        if unlikely(text == NULL):
            break
        items[index] = text
        at = body + size
        index += 1
    r.at = at
    return index


cdef inline const uint8_t* prefetch_rows(const uint8_t* at, const uint8_t* end, Py_ssize_t rows) noexcept:
    """Start loading the table entries of the next one-token rows, and return how far that got.

    A longer row's loads overlap each other without help.
    """
    cdef Py_ssize_t size, _item
    for _item in range(min(2 * rows, MOST_PREFETCHED, (end - at - 3) // 5)):
        size = natural_sizes[at[0]]
        if size == 0 and at[0] | 1 != 0x91:
            break
        prefetch_int(natural_at(at))
        at += size + (size == 0)  # a row's header is one byte
    return at


cdef Py_ssize_t read_rows(Reader* r, int run, PyObject** rows, Py_ssize_t count) except -1:
    cdef const uint8_t* at = r.at
    cdef const uint8_t* end = r.end
    cdef const uint8_t* fetched = at
    cdef const uint8_t* row_end
    cdef Py_ssize_t index = 0, size, filled
    cdef Py_ssize_t most_values = min(r.walk.bounds.max_values, r.size), values = r.walk.values
    if r.walk.depth >= r.walk.bounds.max_depth:
        return 0
    hold_collector(r)
    while index < count and likely(at < end and at[0] >> 4 == 0x90 >> 4):
        size, row_end = at[0] & 15, at + 1
        if unlikely(values + size > most_values):
            break
        if run == INT_RUN and at >= fetched and size == 1:
            fetched = prefetch_rows(at, end, count - index)
        rows[index] = new_row(size)
        if run == INT_RUN:
            filled = load_ints(&row_end, end, list_items(rows[index]), size)
        else:
            filled = load_floats(&row_end, end, list_items(rows[index]), size)
        close_row(rows[index], filled)
        if unlikely(filled < size):
            release(rows[index])
            rows[index] = NULL
            break
        at = row_end
        values += size
        index += 1
    r.at, r.walk.values = at, values
    return index


cdef enum:
    SHORT_VALUE = 9


cdef inline PyObject* load_short(Reader* r, const uint8_t** cursor, int takes) except? NULL:
    """Read a number, or a list of one natural or none, from the next SHORT_VALUE bytes. Else give NULL."""
    cdef const uint8_t* at = cursor[0]
    cdef Py_ssize_t size = at[0] - 0x90
    cdef PyObject* row
    if natural_sizes[at[0]] and takes & TAKES_INT:
        cursor[0] = at + natural_sizes[at[0]]
        return natural_object(natural_at(at))
    if at[0] == 0xCB and takes & TAKES_FLOAT:
        cursor[0] = at + 9
        return PyFloat_FromDouble(double_of_bits(load_big_endian(at + 1)))
    if size == 0 and takes & TAKES_EMPTY_LIST and has_room_for(&r.walk, 0):
        cursor[0] = at + 1
        return PyList_New(0)
    if size != 1 or not takes & TAKES_INT_LIST or not natural_sizes[at[1]]:
        return NULL
    if unlikely(r.walk.values >= r.size or not has_room_for(&r.walk, 1)):
        return NULL
    # A lone id's place in the shared table is seldom in the CPU's cache, so a new int is quicker.
    token = adopt(PyLong_FromLongLong(natural_at(at + 1)))
    row = new_row(1)
    list_items(row)[0] = owned(token)
    close_row(row, 1)
    r.walk.values += 1
    cursor[0] = at + 1 + natural_sizes[at[1]]
    return row
