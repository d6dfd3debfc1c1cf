# Instances of declared classes.

cdef int write_instance(Writer* w, Op* op, PyObject* instance) except -1:
    held = <object>instance
    cdef Shape shape = shape_of(<PyObject*>type_of(instance))
    if w.walk.depth == 0:
        w.walk.root = <PyObject*>shape.tag
    if unlikely(not shape.is_direct or slot_at(instance, shape.unknown_offset)[0] != Py_None):
        return write_irregular_struct(w, shape, held)
    write_fields(w, shape, instance, 0)
    w.walk.depth -= 1
    return 0


cdef inline Step* write_fields(Writer* w, Shape shape, void* base, Py_ssize_t extras) except NULL:
    """Open a struct and write its declared fields, which lie at their offsets from `base`."""
    cdef Step* step = open_container(w, shape.is_tagged + shape.count + extras, shape.is_map)
    cdef Slot* slot = shape.slots
    cdef PyObject* value
    write_raw(w, <PyObject*>shape.packed_tag)
    step.index = FIELD_STEP
    while True:
        if not shape.is_map:
            slot = write_plain_fields(w, slot, shape.slots + shape.count, base)
        if slot == shape.slots + shape.count:
            return step
        step.label, value = slot.name, slot_at(base, slot.offset)[0]
        if unlikely(value == NULL):
            value = <PyObject*>missing
        if shape.is_map:
            write_raw(w, items_of(<PyObject*>shape.packed_names)[slot - shape.slots])
        write_value(w, slot.op, value)
        slot += 1


cdef Slot* write_plain_fields(Writer* w, Slot* slot, Slot* last, void* base) noexcept:
    """Write fields that hold plain scalars or empty lists, and return the first that does not."""
    cdef uint8_t* at = w.at
    cdef uint8_t* end = w.end
    cdef uint8_t* after
    cdef PyObject* value
    while slot < last and likely(end - at >= PLAIN_ROOM):
        value = slot_at(base, slot.offset)[0]
        if unlikely(value == NULL):
            break
        after = store_plain(at, slot.takes, value)
        if after == NULL:
            if not is_empty_list(w, slot.op, value):
                break
            at[0], after = 0x90, at + 1
        at = after
        slot += 1
    w.at = at
    return slot


cdef object missing = MISSING


cdef int write_irregular_struct(Writer* w, Shape shape, instance) except -1:
    """Write an instance that has unknown fields, or whose class does not keep plain slots."""
    cdef tuple values = tuple(ask(&w.walk, 0, structs.field_values, (shape.struct, instance)))
    cdef list extras = []
    cdef void* base = <void*>instance if shape.is_direct else <void*>items_of(<PyObject*>values)
    unknown = values[shape.count]
    if unknown is not None:
        extras = ask(&w.walk, 0, structs.unknown_entries, (shape.struct, unknown, frames_of(w)))
    cdef Step* step = write_fields(w, shape, base, len(extras))
    for key, value in extras:
        if shape.is_map:
            step.index = KEY_STEP
            write_entry(w, &ANY_DICT.op, step, <PyObject*>key, <PyObject*>value)
        else:
            step.index = key
            write_value(w, &ANY.op, <PyObject*>value)
    w.walk.depth -= 1
    return 0
