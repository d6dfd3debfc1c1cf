# Token ids as `array.array("i")`, and which kernels read and write them.

cdef object array_type = array.array
cdef object one_id = array.array("i", [0])

start_id_kernels()


def kernel_names():
    """Return the names of the kernels that this CPU can run, slowest first."""
    return [usable_kernels[index].name.decode() for index in range(usable_kernel_count)]


def use_kernels(name):
    global id_kernels
    id_kernels = usable_kernels[<int>kernel_names().index(name)]


def kernels_in_use():
    return id_kernels.name.decode()


cdef object read_id_array(Reader* r, Py_ssize_t count):
    """Read an open array's items. If the kernels do not take them all, read none and return None."""
    cdef const uint8_t* at = r.at
    cdef Py_buffer view
    ids = one_id * count
    PyObject_GetBuffer(ids, &view, PyBUF_WRITABLE)
    cdef Py_ssize_t found = load_ids(&at, r.end, <int32_t*>view.buf, count) if count else 0
    PyBuffer_Release(&view)
    if found < count:
        return None
    r.at = at
    return ids


cdef PyObject* narrow_to_array(Reader* r, ids) except NULL:
    leave_c(r)
    return owned(as_token_array(ids))


def are_below(values, bound):
    """The twin of values.are_below, which takes over unless the bound is from 1 to 2**30 - 1."""
    cdef int64_t limit = natural_of(<PyObject*>bound), value
    cdef Py_ssize_t index
    cdef Py_buffer view
    cdef uint32_t highest = 0
    if limit > 0 and is_plain_sequence(<PyObject*>values):
        for index in range(size_of(<PyObject*>values)):
            value = natural_of(items_of(<PyObject*>values)[index])
            if <uint64_t>value >= <uint64_t>limit:
                return False
        return True
    if limit > 0 and type(values) is array_type and values.typecode == "i":
        PyObject_GetBuffer(values, &view, PyBUF_C_CONTIGUOUS)
        for index in range(view.len // 4):
            highest = max(highest, (<uint32_t*>view.buf)[index])  # a negative id is a huge one here
        PyBuffer_Release(&view)
        return highest < limit
    return are_below_in_python(values, bound)
