# Maps: those that become dicts, and the named fields of a struct.

cdef enum:
    # A larger dict grows as it is filled, so that repeated keys reserve nothing.
    LARGEST_PRESIZED = 1024

cdef Py_ssize_t unwatched_keys = collisions.UNWATCHED_KEYS


cdef inline bint hide_dict(entries) noexcept:
    """Return whether it was visible. CPython shows a dict when it first gets a container."""
    if not PyObject_GC_IsTracked(<PyObject*>entries):
        return False
    hide(<PyObject*>entries)
    return True


cdef inline bint store_entry(entries, key, value) except -1:
    """Store in a hidden dict. Return whether it must be shown once it is whole."""
    PyDict_SetItem(<PyObject*>entries, <PyObject*>key, <PyObject*>value)
    if PyType_IS_GC(type_of(<PyObject*>value)) or PyType_IS_GC(type_of(<PyObject*>key)):
        return hide_dict(entries)
    return False


cdef object watch_key(Reader* r, watch, entries, key, const uint8_t* key_at, Py_ssize_t count):
    """Call for each key of a map from the first that is no str. Return the map's CollisionWatch."""
    if type(key) is not int or count > unwatched_keys:
        leave_c(r)  # an enum, for one, hashes itself in Python
        ask(&r.walk, key_at - r.start, collisions.check_hashable, (key,))
    if count > unwatched_keys:
        watch = watch or collisions.CollisionWatch()
        ask(&r.walk, key_at - r.start, watch.admit, (entries, key))
    return watch


cdef PyObject* read_dict(Reader* r, Op* op) except NULL:
    cdef Py_ssize_t count = enter(r, True), _index
    cdef const uint8_t* key_at
    cdef PyObject* value
    entries, watch = adopt(new_dict(count if count <= LARGEST_PRESIZED else 0)), None
    cdef bint must_show = hide_dict(entries)
    for _index in range(count):
        current_step(r).index, key_at = NO_STEP, r.at
        key = adopt(read_key(r, op.item))
        if unlikely(type(key) is not str or watch is not None):
            watch = watch_key(r, watch, entries, key, key_at, count)
        current_step(r)[0] = Step(KEY_STEP, <PyObject*>key)
        value = load_short(r, &r.at, op.items[1].takes) if likely(r.end - r.at >= SHORT_VALUE) else NULL
        must_show |= store_entry(entries, key, adopt(value if value != NULL else read_value(r, op.items[1])))
    if must_show:
        show(<PyObject*>entries)
    r.walk.depth -= 1
    return owned(entries)


cdef inline bint is_text(const uint8_t* text, Py_ssize_t size, bytes expected) noexcept:
    return size == size_of(<PyObject*>expected) and same_bytes(text, expected, size)


cdef Shape find_map_tag(Reader* r, Op* op, const uint8_t* map_at, Py_ssize_t* count):
    """Look ahead for a map's tag. If it comes first, as is usual, it is not read twice."""
    cdef const uint8_t* first = r.at
    cdef const uint8_t* body
    cdef Py_ssize_t index
    for index in range(count[0]):
        if next_format(r) != F_STR:
            skip(r)
        else:
            body = skip_scalar(r, 0)
            if is_text(body, r.at - body, (<Compiled>op.owner).tag_field):
                shape = read_tag(r, op)
                if index == 0:
                    count[0] -= 1
                else:
                    r.at = first
                return shape
        skip(r)
    r.at = first
    leave_c(r)
    node = <object>op.node
    if node.only_class is None:
        fail(&r.walk, faults.no_tag(node, input_of(r), None), map_at - r.start)
    return declared_shape(node.only_class)


cdef inline Slot* find_slot(Shape shape, Slot* expected, const uint8_t* name, Py_ssize_t size) noexcept:
    """Fields mostly come in declared order, so the search starts after the last one found."""
    cdef Slot* last = shape.slots + shape.count
    cdef Slot* slot = expected
    cdef Py_ssize_t _tries
    for _tries in range(shape.count):
        if slot == last:
            slot = shape.slots
        if slot.name_size == size and same_bytes(slot.name_bytes, name, size):
            return slot
        slot += 1
    return NULL


cdef class OtherEntries:
    """The entries of a Wire map that name no field."""
    cdef object named, watch


cdef object read_named_fields(Reader* r, Op* op, Shape shape, void* base, Py_ssize_t count):
    """Return a Wire class's unknown fields, a TypedDict itself, or None."""
    cdef Step* step = current_step(r)
    cdef Slot* expected = shape.slots
    cdef Slot* slot
    cdef PyObject* value
    cdef const uint8_t* key_at
    cdef const uint8_t* body
    cdef OtherEntries others = None
    cdef Py_ssize_t _index
    in_order = {} if shape.is_typed_dict else None
    for _index in range(count):
        step.index, key_at, slot = NO_STEP, r.at, NULL
        if likely(next_format(r) == F_STR):
            body = skip_scalar(r, 0)
            slot = find_slot(shape, expected, body, r.at - body)
        if unlikely(slot == NULL):
            r.at = key_at
            others = read_other_entry(r, op, shape, others, count + shape.is_tagged)
            continue
        step[0], expected = Step(FIELD_STEP, slot.name), slot + 1
        value = read_value(r, slot.op)
        value, slot_at(base, slot.offset)[0] = slot_at(base, slot.offset)[0], value
        if unlikely(value != NULL):
            leave_c(r)
            release(value)  # the earlier value of a repeated key
        if unlikely(in_order is not None):
            in_order[<object>slot.name] = <object>slot_at(base, slot.offset)[0]
    return in_order if likely(others is None) else UnknownFields(named=others.named)


cdef OtherEntries read_other_entry(Reader* r, Op* op, Shape shape, OtherEntries others, Py_ssize_t count):
    cdef const uint8_t* key_at = r.at
    cdef const uint8_t* body = NULL
    cdef Shape other
    if first_bytes[key_at[0]].format == F_STR:
        body = skip_scalar(r, 0)
    if body != NULL and shape.is_tagged and is_text(body, r.at - body, shape.tag_field):
        key_at = r.at
        other = read_tag(r, op)
        if other is not shape:
            leave_c(r)
            fail(&r.walk, faults.second_tag(other.struct.declaration.wire_tag), key_at - r.start)
    elif shape.is_wire:
        leave_c(r)
        if others is None:
            others = OtherEntries.__new__(OtherEntries)
            others.named = {}
        r.at = key_at
        key = adopt(read_key(r, &ANY_KEY.op))
        if type(key) is not str or others.watch is not None:
            others.watch = watch_key(r, others.watch, others.named, key, key_at, count)
        current_step(r)[0] = Step(KEY_STEP, <PyObject*>key)
        others.named[key] = adopt(read_value(r, &ANY.op))
    elif body == NULL:
        unexpected(r, &STR.op, key_at)
    elif shape.forbids_unknown:
        leave_c(r)
        name = (<const char*>body)[: r.at - body].decode("utf-8", "surrogateescape")
        fail(&r.walk, faults.unknown_field(name, shape.struct.positions), key_at - r.start)
    else:
        skip(r)
    return others
