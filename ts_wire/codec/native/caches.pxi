# Shared immutable objects that spare the decoder an allocation. Both tables have a fixed size.

cdef enum:
    STRING_BITS = 12
    LONGEST_CACHED_STRING = 64

cdef PyObject* cached_strings[1 << STRING_BITS]


cdef inline PyObject* short_ascii(const uint8_t* text, Py_ssize_t size) except? NULL:
    """Return a new reference to the str, or NULL with no error if the bytes are not ASCII."""
    cdef uint64_t seen
    cdef PyObject** place = &cached_strings[hash_bytes(text, size, &seen) >> (64 - STRING_BITS)]
    cdef PyObject* cached = place[0]
    if not all_ascii(seen):
        return NULL
    if cached != NULL and ascii_length(cached) == size and same_bytes(ascii_bytes(cached), text, size):
        return new_reference(cached)
    place[0] = new_ascii(text, size)
    release_if_set(cached)
    return new_reference(place[0])


cdef inline PyObject* natural_object(uint64_t value) except NULL:
    return PyLong_FromLongLong(value)
