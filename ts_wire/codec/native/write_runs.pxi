# Tight loops over a list's leading items. Each returns how many it wrote, and stops at the first
# that needs the general path. None runs Python code, so the list cannot change under it.

cdef enum:
    LOOK_AHEAD = 48


cdef inline Py_ssize_t write_run(Writer* w, Op* op, PyObject** items, Py_ssize_t count) except -1:
    if op.run == INT_RUN:
        return write_ids(w, items, count)
    if op.run == ROW_RUN:
        return write_rows(w, op.item.run, items, count)
    if op.run == STR_RUN:
        return write_plain_items(w, TAKES_STR, items, count)
    return write_plain_items(w, op.item.takes, items, count)


cdef Py_ssize_t write_ids(Writer* w, PyObject** items, Py_ssize_t count) except -1:
    reserve(w, 5 * count)
    cdef uint8_t* at = w.at
    cdef uint8_t* after
    cdef Py_ssize_t index = 0
    while index + 4 <= count:
        # In a long-lived process a list's ints lie scattered, where no CPU would guess them.
        if likely(index + LOOK_AHEAD + 4 <= count):
            prefetch(items[index + LOOK_AHEAD])
            prefetch(items[index + LOOK_AHEAD + 2])
        after = store_four_naturals(at, items + index)
        if unlikely(after == NULL):
            break
        at = after
        index += 4
    w.at = at
    return index + store_ints(&w.at, items + index, count - index)


cdef inline Py_ssize_t store_ints(uint8_t** cursor, PyObject** items, Py_ssize_t count) noexcept:
    cdef uint8_t* at = cursor[0]
    cdef Py_ssize_t index = 0
    cdef int64_t value
    while index < count and likely(type_of(items[index]) == &PyLong_Type):
        value = small_natural(items[index])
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


cdef Py_ssize_t write_rows(Writer* w, int run, PyObject** rows, Py_ssize_t count) except -1:
    cdef uint8_t* at = w.at
    cdef uint8_t* end = w.end
    cdef uint8_t* row_end
    cdef Py_ssize_t index = 0, size, written
    cdef Py_ssize_t values_left = w.walk.bounds.max_values - w.walk.values
    if w.walk.depth >= w.walk.bounds.max_depth:
        return 0
    while index < count and likely(type_of(rows[index]) == &PyList_Type):
        size = size_of(rows[index])
        prefetch(rows[min(index + LOOK_AHEAD // 2, count - 1)])
        if unlikely(size > values_left or end - at < 9 * size + SLACK):
            break
        row_end = store_count(at, size, False)
        if run == INT_RUN:
            written = store_ints(&row_end, list_items(rows[index]), size)
        else:
            written = store_floats(&row_end, list_items(rows[index]), size)
        if unlikely(written < size):
            break
        at = row_end
        values_left -= size
        index += 1
    w.at = at
    w.walk.values = w.walk.bounds.max_values - values_left
    return index


ctypedef fused array_item:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef int write_array_items(Writer* w, array_item* items, Py_ssize_t count) except -1:
    cdef Py_ssize_t index
    cdef array_item value
    reserve(w, (sizeof(array_item) + 1) * count)
    cdef uint8_t* at = w.at
    for index in range(count):
        memcpy(&value, <char*>items + index * sizeof(array_item), sizeof(array_item))  # may be unaligned
        at = store_unsigned(at, value) if value > 0 else store_signed(at, value)
    w.at = at
    return 0


cdef int write_int_array(Writer* w, array) except -1:
    """Write a typed view of integers, with no Python int for any of them."""
    cdef Py_buffer view
    cdef Py_ssize_t count = len(array)
    cdef bint is_signed = array.format.islower()
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    try:
        open_container(w, count, False)
        count = view.len // view.itemsize
        if view.itemsize == 8 and is_signed:
            write_array_items(w, <int64_t*>view.buf, count)
        elif view.itemsize == 8:
            write_array_items(w, <uint64_t*>view.buf, count)
        elif view.itemsize == 4 and is_signed:
            write_array_items(w, <int32_t*>view.buf, count)
        elif view.itemsize == 4:
            write_array_items(w, <uint32_t*>view.buf, count)
        elif view.itemsize == 2 and is_signed:
            write_array_items(w, <int16_t*>view.buf, count)
        elif view.itemsize == 2:
            write_array_items(w, <uint16_t*>view.buf, count)
        elif is_signed:
            write_array_items(w, <int8_t*>view.buf, count)
        else:
            write_array_items(w, <uint8_t*>view.buf, count)
        w.walk.depth -= 1
    finally:
        PyBuffer_Release(&view)
    return 0
