# Tight loops over a list's leading items. Each returns how many it wrote, and stops at the first
# that needs the general path. None runs Python code, so the list cannot change under it.

cdef enum:
    FEWEST_BATCHED_IDS = 16

cdef object zero_int = 0, zero_float = 0.0


cdef Py_ssize_t write_run(Writer* w, Op* op, PyObject** items, Py_ssize_t count) except -1:
    if op.run == INT_RUN:
        return write_ids(w, items, count)
    if op.run == ANY_RUN:
        return write_untyped_runs(w, items, count, op.item == &ANY.op)
    if op.run == ROW_RUN and op.item.run == INT_RUN:
        return write_rows(w, INT_RUN, items, count)
    if op.run == ROW_RUN:
        return write_rows(w, FLOAT_RUN, items, count)
    if op.run == STR_RUN:
        return store_strs(&w.at, w.end, items, count)
    return write_plain_items(w, op.item.takes, items, count)


cdef Py_ssize_t write_untyped_runs(Writer* w, PyObject** items, Py_ssize_t count, bint takes_rows) except -1:
    """Where no type is declared, each run is chosen by its first item."""
    cdef Py_ssize_t index = 0, done = 1
    cdef PyObject* first
    while done and index < count:
        first = items[index]
        if type_of(first) == &PyLong_Type:
            done = write_ids(w, items + index, count - index)
        elif type_of(first) == &PyUnicode_Type:
            done = store_strs(&w.at, w.end, items + index, count - index)
        elif type_of(first) != &PyList_Type or not takes_rows:
            done = write_plain_items(w, ANY.op.takes, items + index, count - index)
        elif size_of(first) and type_of(list_items(first)[0]) == &PyFloat_Type:
            done = write_rows(w, FLOAT_RUN, items + index, count - index)
        else:
            done = write_rows(w, INT_RUN, items + index, count - index)
        index += done
    return index


cdef inline Py_ssize_t write_ids(Writer* w, PyObject** items, Py_ssize_t count) except -1:
    reserve(w, 5 * count)
    # A list of mostly other ints comes back here after each of them, so it starts no batch.
    cdef Py_ssize_t done = store_ints(&w.at, items, min(count, FEWEST_BATCHED_IDS))
    if done < FEWEST_BATCHED_IDS:
        return done
    return done + store_id_list(&w.at, items + done, count - done)


cdef inline Py_ssize_t store_ints(uint8_t** cursor, PyObject** items, Py_ssize_t count) noexcept:
    cdef uint8_t* at = cursor[0]
    cdef Py_ssize_t index = 0
    cdef int64_t value
    while index < count:
        value = natural_of(items[index])
        if unlikely(value < 0):
            break
        at = store_natural(at, value)
        index += 1
    cursor[0] = at
    return index


cdef inline Py_ssize_t store_floats(uint8_t** cursor, PyObject** items, Py_ssize_t count) noexcept:
    cdef uint8_t* at = cursor[0]
    cdef Py_ssize_t index = 0
    while index < count and likely(type_of(items[index]) == &PyFloat_Type):
        at = store_wide(at, 0xCB, bits_of_double(PyFloat_AS_DOUBLE(items[index])))
        index += 1
    cursor[0] = at
    return index


cdef inline Py_ssize_t store_strs(
    uint8_t** cursor, uint8_t* end, PyObject** items, Py_ssize_t count
) noexcept:
    cdef uint8_t* at = cursor[0]
    cdef uint8_t* after
    cdef Py_ssize_t index = 0
    while index < count and likely(end - at >= PLAIN_ROOM and type_of(items[index]) == &PyUnicode_Type):
        if likely(index + LOOK_AHEAD < count):
            # A str's bytes often lie in the cache line after its header's.
            prefetch(items[index + LOOK_AHEAD])
            prefetch(<char*>items[index + LOOK_AHEAD] + 64)
        after = store_ascii(at, items[index])
        if unlikely(after == NULL):
            break
        at = after
        index += 1
    cursor[0] = at
    return index


cdef inline Py_ssize_t write_plain_items(
    Writer* w, int takes, PyObject** items, Py_ssize_t count
) noexcept:
    cdef uint8_t* at = w.at
    cdef uint8_t* end = w.end
    cdef uint8_t* after
    cdef Py_ssize_t index = 0
    while index < count and likely(end - at >= PLAIN_ROOM):
        after = store_plain(at, takes, items[index])
        if unlikely(after == NULL):
            break
        at = after
        index += 1
    w.at = at
    return index


cdef inline Py_ssize_t write_rows(Writer* w, int run, PyObject** rows, Py_ssize_t count) except -1:
    cdef uint8_t* at = w.at
    cdef uint8_t* end = w.end
    cdef uint8_t* row_end
    cdef PyObject* row
    cdef PyObject* stand_in = <PyObject*>zero_float
    cdef Py_ssize_t index = 0, size, written
    cdef Py_ssize_t values_left = w.walk.bounds.max_values - w.walk.values
    if w.walk.depth >= w.walk.bounds.max_depth:
        return 0
    if run == INT_RUN:
        stand_in = <PyObject*>zero_int
    while index < count and likely(type_of(rows[index]) == &PyList_Type):
        # A row's items lie apart from the row, so the two are fetched in stages.
        if likely(index + LOOK_AHEAD < count):
            prefetch(<char*>rows[index + LOOK_AHEAD] + 16)
            row = rows[index + LOOK_AHEAD // 2]
            if likely(type_of(row) == &PyList_Type):
                prefetch(list_items(row))
        row = rows[index]
        size = size_of(row)
        if unlikely(size > values_left or end - at < 9 * size + SLACK):
            break
        if size <= 1:
            row_end = store_tiny_row(at, row, &stand_in, run == INT_RUN)
            if unlikely(row_end == NULL):
                break
        else:
            row_end = store_count(at, size, False)
            if run == INT_RUN:
                written = store_ints(&row_end, list_items(row), size)
            else:
                written = store_floats(&row_end, list_items(row), size)
            if unlikely(written < size):
                break
        at = row_end
        values_left -= size
        index += 1
    w.at = at
    w.walk.values = w.walk.bounds.max_values - values_left
    return index


cdef inline uint8_t* store_short_list(Walk* walk, uint8_t* at, int takes, PyObject* items) noexcept:
    """Write an unused column or a step's few tokens, or return NULL. Needs PLAIN_ROOM."""
    cdef Py_ssize_t size = size_of(items)
    if size > 15 or not takes & (TAKES_INT_LIST if size else TAKES_EMPTY_LIST):
        return NULL
    if unlikely(not has_room_for(walk, size)):
        return NULL
    at[0] = 0x90 | size
    at += 1
    if store_ints(&at, list_items(items), size) < size:
        return NULL
    walk.values += size
    return at
