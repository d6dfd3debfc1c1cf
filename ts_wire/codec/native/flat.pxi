# A short cut for small messages that hold only plain scalars, as most control replies do: they are
# far within the default limits, so no path or count is kept. At anything else it gives NULL with
# no error set, and the general walk starts over.

cdef enum:
    FLAT_CAPACITY = 1024


cdef inline PyObject* write_flat(Shape shape, PyObject* instance) except? NULL:
    cdef uint8_t buffer[FLAT_CAPACITY + PLAIN_ROOM]
    cdef uint8_t* at = buffer + shape.flat_head_size
    cdef Slot* slot = shape.slots
    cdef Slot* last = slot + shape.count
    cdef PyObject* value
    if has_unknown_fields(shape, instance):
        return NULL
    memcpy(buffer, shape.flat_head, FLAT_HEAD_CAPACITY)
    while slot < last:
        value = slot_at(instance, slot.offset)[0]
        if unlikely(value == NULL or at - buffer > FLAT_CAPACITY):
            return NULL
        at = store_plain(at, slot.takes, value)
        if unlikely(at == NULL):
            return NULL
        slot += 1
    return PyBytes_FromStringAndSize(<char*>buffer, at - buffer)


cdef inline PyObject* read_flat(Op* op, const uint8_t* at, Py_ssize_t size) except? NULL:
    cdef const uint8_t* end = at + size
    if op.tags == NULL or op.tag_format != F_STR or not 3 <= size <= FLAT_CAPACITY:
        return NULL
    cdef Py_ssize_t count = at[0] - 0x91, length = short_str_length(at + 1)
    cdef const uint8_t* tag = at + 2 + (at[1] == 0xD9)
    if length < 0 or length > end - tag:
        return NULL
    cdef PyObject* shape = find_tag(op.tags, tag, length)
    if shape == NULL or not (<Shape>shape).flat_head_size or count != (<Shape>shape).count:
        return NULL
    if (<Shape>shape).post_init is not None:
        return NULL
    at = tag + length
    cdef Slot* slot = (<Shape>shape).slots
    cdef Slot* last = slot + count
    cdef PyObject* value
    held = <Shape>shape
    instance = adopt(allocate_hidden(held.cls))
    while slot < last and likely(at < end):
        if slot.takes & constant_kinds[at[0]]:
            value = new_reference(constants[at[0] - 0xC0])
            at += 1
        else:
            value = load_plain(&at, end, slot.takes)
            if value == NULL:
                return NULL
        slot_at(<PyObject*>instance, slot.offset)[0] = value
        slot += 1
    if unlikely(slot != last or at != end):
        return NULL
    if held.unknown_offset != NO_OFFSET:
        slot_at(<PyObject*>instance, held.unknown_offset)[0] = new_reference(Py_None)
    if held.is_tracked and not held.is_msgspec_struct:
        show(<PyObject*>instance)
    return owned(instance)


cdef inline PyObject* load_plain(const uint8_t** cursor, const uint8_t* end, int takes) except? NULL:
    """Read an unsigned int of up to 32 bits, or a short ASCII str."""
    cdef const uint8_t* at = cursor[0]
    cdef Py_ssize_t size = natural_sizes[at[0]]
    if size:
        if not takes & TAKES_INT or size > end - at:
            return NULL
        cursor[0] = at + size
        return natural_object(at[0] if size == 1 else load_number(at + 1, size - 1))
    if not takes & TAKES_STR or (at[0] == 0xD9 and end - at < 2):
        return NULL
    size = short_str_length(at)
    at += 1 + (at[0] == 0xD9)
    if size < 0 or size > end - at or not is_ascii(at, size):
        return NULL
    cursor[0] = at + size
    return new_ascii(at, size)


cdef inline Py_ssize_t short_str_length(const uint8_t* at) noexcept:
    if at[0] >> 5 == 0xA0 >> 5:
        return at[0] & 31
    return at[1] if at[0] == 0xD9 else -1
