# Finds a family's variant from a tag's bytes, without making a str.

cdef enum:
    TAG_PLACES = 256

# Counts the times that a tag changed hands. A table from an earlier count is stale.
cdef uint64_t tag_generation = 0


def _forget_tags():
    global tag_generation
    tag_generation += 1


redeclaration_listeners.append(_forget_tags)


cdef class TagTable:
    """The variants met so far, in an open-addressed table that is at most half full."""
    cdef PyObject* places[TAG_PLACES]
    cdef list shapes
    cdef uint64_t generation


cdef inline size_t tag_place(const uint8_t* tag, Py_ssize_t size) noexcept:
    # The first bytes and the length tell tags apart well enough.
    return ((hash_bytes(tag, 8 if size > 8 else size) >> 56) + <size_t>size) % TAG_PLACES


cdef inline PyObject* find_tag(TagTable table, const uint8_t* tag, Py_ssize_t size) noexcept:
    """Return the borrowed Shape, or NULL."""
    cdef size_t place = tag_place(tag, size)
    cdef PyObject* known
    if table.generation != tag_generation:
        return NULL
    while table.places[place] != NULL:
        known = <PyObject*>(<Shape>table.places[place]).tag_bytes
        if size_of(known) == size and same_bytes(<uint8_t*>PyBytes_AS_STRING(known), tag, size):
            return table.places[place]
        place = (place + 1) % TAG_PLACES
    return NULL


cdef int remember_tag(TagTable table, Shape shape, uint64_t generation) except -1:
    cdef size_t place = tag_place(shape.tag_bytes, len(shape.tag_bytes))
    cdef list dropped = table.shapes, fresh = []
    if table.generation != generation or dropped is None or len(dropped) >= TAG_PLACES // 2:
        memset(table.places, 0, sizeof(table.places))
        table.shapes, table.generation = fresh, generation
    table.shapes.append(shape)
    while table.places[place] != NULL:
        place = (place + 1) % TAG_PLACES
    table.places[place] = <PyObject*>shape
    return 0
