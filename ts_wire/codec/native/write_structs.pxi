# Instances of declared classes.

cdef object missing = MISSING


cdef int write_instance(Writer* w, Op* op, PyObject* instance) except -1:
    """Write an instance of a Wire class."""
    held = <object>instance
    return write_struct(w, shape_of(<PyObject*>type_of(instance)), <PyObject*>held)


cdef inline PyObject* shape_in(Op* op, PyTypeObject* cls) except? NULL:
    """Return the borrowed Shape of a msgspec Struct or dataclass that a type names, or NULL."""
    cdef Op* member
    cdef int format
    for format in range(F_ARRAY, F_MAP + 1):
        member = op.by_format[format]
        if member == NULL or (member.kind != K_STRUCT and member.kind != K_TAGGED):
            continue
        if likely(member.shape != NULL and <PyObject*>(<Shape>member.shape).cls == <PyObject*>cls):
            if likely((<Shape>member.shape).is_msgspec_struct or (<Shape>member.shape).is_dataclass):
                return member.shape
        declaration = (<Compiled>member.owner).declarations.get(<object>cls)
        if declaration is not None:
            shape = declared_shape(declaration)
            member.shape = <PyObject*>shape
            return <PyObject*>shape
    return NULL


cdef inline bint has_unknown_fields(Shape shape, PyObject* instance) noexcept:
    return shape.unknown_offset != NO_OFFSET and slot_at(instance, shape.unknown_offset)[0] != Py_None


cdef inline int write_struct(Writer* w, Shape shape, PyObject* instance) except -1:
    """The caller holds the instance."""
    if w.walk.depth == 0:
        w.walk.root = <PyObject*>shape.tag
    if unlikely(not shape.is_direct or has_unknown_fields(shape, instance)):
        return write_irregular_struct(w, shape, <object>instance)
    write_fields(w, shape, instance, 0)
    w.walk.depth -= 1
    return 0


cdef inline Step* write_fields(Writer* w, Shape shape, void* base, Py_ssize_t extras) except NULL:
    """Open a struct and write its declared fields, which lie at their offsets from `base`."""
    if shape.is_map:
        return write_named_fields(w, shape, base, extras)
    cdef Step* step = open_container(w, shape.is_tagged + shape.count + extras, False)
    cdef Slot* slot = shape.slots
    cdef Slot* last = slot + shape.count
    cdef PyObject* value
    if shape.is_tagged:
        write_raw(w, <PyObject*>shape.packed_tag)
    step.index = FIELD_STEP
    while True:
        slot = write_plain_fields(w, slot, last, base)
        if slot == last:
            return step
        step.label, value = slot.name, slot_at(base, slot.offset)[0]
        write_value(w, slot.op, value if likely(value != NULL) else <PyObject*>missing)
        slot += 1


cdef Slot* write_plain_fields(Writer* w, Slot* slot, Slot* last, void* base) noexcept:
    """Write fields that hold plain scalars or short lists, and return the first that does not."""
    cdef uint8_t* at = w.at
    cdef uint8_t* after
    cdef PyObject* value
    cdef PyObject* none = Py_None
    # A nil takes one byte, so with this much to spare none of them needs a check for room.
    cdef Py_ssize_t room = PLAIN_ROOM + (last - slot)
    if unlikely(w.end - at < room):
        return slot
    cdef uint8_t* end = w.end - room
    while slot < last:
        value = slot_at(base, slot.offset)[0]
        if value == none and likely(slot.takes & TAKES_NIL):
            at[0] = 0xC0
            at += 1
            slot += 1
            continue
        if unlikely(value == NULL or at > end):
            break
        if type_of(value) == &PyList_Type:
            after = store_short_list(&w.walk, at, slot.takes, value)
        else:
            after = store_plain(at, slot.takes, value)
        if after == NULL:
            break
        at = after
        slot += 1
    w.at = at
    return slot


cdef inline bint is_left_out(Shape shape, Slot* slot, PyObject* value) noexcept:
    """The twin of structs.is_left_out."""
    if shape.omits_defaults:
        if value == slot.default:
            return True
        if <PyObject*>type_of(value) == slot.factory:
            if type_of(value) == &PyList_Type:
                return size_of(value) == 0
            if type_of(value) == &PyDict_Type:
                return PyDict_GET_SIZE(value) == 0
            return type_of(value) == &PySet_Type and PySet_GET_SIZE(value) == 0
    return value == <PyObject*>shape.unset or (value == <PyObject*>missing and shape.skips_missing)


cdef Step* write_named_fields(Writer* w, Shape shape, void* base, Py_ssize_t extras) except NULL:
    cdef Py_ssize_t header = w.at - w.start, count = shape.is_tagged + extras
    cdef Step* step = open_container(w, shape.most_entries + extras, True)
    cdef Py_ssize_t width = w.at - w.start - header - 1, index
    cdef Slot* slot
    cdef PyObject* value
    cdef uint8_t* after
    write_raw(w, <PyObject*>shape.packed_tag)
    step.index = FIELD_STEP
    for index in range(shape.count):
        slot = &shape.slots[index]
        value = slot_at(base, slot.offset)[0]
        if unlikely(value == NULL):
            value = <PyObject*>missing
        if is_left_out(shape, slot, value):
            continue
        count += 1
        write_raw(w, slot.packed_name)
        after = try_plain(w.at, w.end, slot.op, value)
        if after != NULL:
            w.at = after
        else:
            step.label = slot.name
            write_value(w, slot.op, value)
    # The header keeps its width, and gets the count of what was written.
    if width == 0:
        w.start[header] = 0x80 | count
    for index in range(width):
        w.start[header + width - index] = <uint8_t>(count >> 8 * index)
    return step


cdef int write_irregular_struct(Writer* w, Shape shape, instance) except -1:
    """Write an instance that has unknown fields, or whose class does not keep plain slots."""
    cdef tuple values
    cdef list extras = []
    cdef Py_ssize_t index
    if shape.is_typed_dict:
        return write_typed_dict(w, shape, instance)
    if shape.reads_dict:
        stored = <dict?>instance.__dict__
        found = [stored.get(<object>shape.slots[index].attribute, missing) for index in range(shape.count)]
        found.append(None)
        values = tuple(found)
    else:
        values = tuple(ask(&w.walk, 0, structs.field_values, (shape.struct, instance)))
    unknown = values[shape.count]  # a NamedTuple that is too short ends here
    cdef void* base = <void*>instance if shape.is_direct else <void*>items_of(<PyObject*>values)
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


cdef int write_typed_dict(Writer* w, Shape shape, instance) except -1:
    cdef tuple entries = tuple(ask(&w.walk, 0, structs.typed_entries, (shape.struct, instance)))
    cdef Step* step = open_container(w, len(entries), True)
    cdef Py_ssize_t position
    for position, value in entries:
        if not 0 <= position < shape.count:
            refuse_change(w, step)
        step[0] = Step(FIELD_STEP, shape.slots[position].name)
        write_raw(w, shape.slots[position].packed_name)
        write_value(w, shape.slots[position].op, <PyObject*>value)
    w.walk.depth -= 1
    return 0
