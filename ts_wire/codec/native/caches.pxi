# Shared immutable objects that spare the decoder an allocation. Every table has a fixed size.

cdef enum:
    KEY_BITS = 14
    ITEM_BITS = 12
    # A miss costs about as much as this many hits save.
    MISS_WEIGHT = 4
    LONGEST_CACHED_STRING = 64

# Two tables, of at most 2.2 and 0.6 MB, so that a stream of request ids cannot evict the map keys.
cdef PyObject* cached_keys[1 << KEY_BITS]
cdef PyObject* cached_items[1 << ITEM_BITS]


cdef inline PyObject* cached_ascii(
    PyObject** table, int bits, const uint8_t* text, Py_ssize_t size, Py_ssize_t* misses
) except? NULL:
    """Return a new reference to the str, or NULL with no error if the bytes are not ASCII."""
    cdef PyObject** place = &table[hash_bytes(text, size) >> (64 - bits)]
    cdef PyObject* cached = place[0]
    if cached != NULL and ascii_length(cached) == size and same_bytes(ascii_body(cached), text, size):
        misses[0] = max(misses[0] - 1, 0)
        return new_reference(cached)
    if not is_ascii(text, size):
        return NULL
    misses[0] += MISS_WEIGHT
    place[0] = new_ascii(text, size)
    release_if_set(cached)
    return new_reference(place[0])
