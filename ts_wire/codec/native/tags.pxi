# Finds a family's variant from a tag's bytes, without making a str.

# Counts the times that a tag changed hands. A table from an earlier count is stale.
cdef uint64_t tag_generation = 0


def _forget_tags():
    global tag_generation
    tag_generation += 1


redeclaration_listeners.append(_forget_tags)


cdef inline size_t tag_place(const uint8_t* tag, Py_ssize_t size) noexcept:
    # The first bytes and the length tell tags apart well enough.
    return ((hash_bytes(tag, 8 if size > 8 else size) >> 56) + <size_t>size) % TAG_PLACES


cdef inline PyObject* find_tag(TagTable* table, const uint8_t* tag, Py_ssize_t size) noexcept:
    """Return the borrowed Shape, or NULL."""
    cdef size_t place = tag_place(tag, size)
    cdef KnownTag* known
    if table.generation != tag_generation:
        return NULL
    while True:
        known = &table.places[place]
        if known.shape == NULL or (known.size == size and same_bytes(known.text, tag, size)):
            return known.shape
        place = (place + 1) % TAG_PLACES


cdef int remember_tag(Compiled family, Shape shape, uint64_t generation) except -1:
    cdef TagTable* table = family.op.tags
    cdef const uint8_t* tag = shape.tag_bytes
    cdef size_t place = tag_place(tag, len(shape.tag_bytes))
    cdef list fresh = []
    if table.generation != generation or len(family.variants) >= TAG_PLACES // 2:
        memset(table.places, 0, sizeof(table.places))
        table.generation = generation
        fresh, family.variants = family.variants, fresh  # the old ones go when the table is whole
    family.variants.append(shape)
    while table.places[place].shape != NULL:
        place = (place + 1) % TAG_PLACES
    table.places[place] = KnownTag(<PyObject*>shape, tag, len(shape.tag_bytes))
    return 0
