# Arrays of integers, written with no Python int for any item.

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
    """Hand the items to the kernels a batch at a time, as far as they are token ids."""
    cdef int32_t ids[IDS_AT_ONCE]
    cdef const uint8_t* batch
    cdef Py_ssize_t done = 0, size, index
    cdef uint64_t all_bits
    cdef array_item value
    reserve(w, (sizeof(array_item) + 1) * count)
    while done < count:
        size, batch = min(count - done, IDS_AT_ONCE), <uint8_t*>items + done * sizeof(array_item)
        if sizeof(array_item) == 4:
            index = store_ids(&w.at, batch, size)
        else:
            all_bits = 0
            for index in range(size):
                memcpy(&value, batch + index * sizeof(array_item), sizeof(array_item))  # may be unaligned
                ids[index] = <int32_t>value
                all_bits |= <uint64_t>value
            index = store_ids(&w.at, <uint8_t*>ids, size) if all_bits >> 31 == 0 else 0
        while index < size:
            memcpy(&value, batch + index * sizeof(array_item), sizeof(array_item))
            w.at = store_unsigned(w.at, value) if value > 0 else store_signed(w.at, value)
            index += 1
        done += size
    return 0


cdef int write_int_array(Writer* w, integers) except -1:
    """Write an `array.array` or a typed view, whose format is one letter."""
    cdef Py_buffer view
    PyObject_GetBuffer(integers, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    cdef Py_ssize_t count = view.len // view.itemsize
    cdef bint is_signed = view.format[0] >= c"a"
    try:
        open_container(w, count, False)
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
