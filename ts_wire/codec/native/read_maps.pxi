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
    if count > unwatched_keys:
        watch = watch or collisions.CollisionWatch()
        ask(&r.walk, key_at - r.start, watch.admit, (entries, key))
    return watch


cdef PyObject* read_dict(Reader* r, Op* op) except NULL:
    cdef Py_ssize_t count = enter(r, True), _index
    cdef const uint8_t* key_at
    entries, watch = adopt(new_dict(count if count <= LARGEST_PRESIZED else 0)), None
    cdef bint must_show = hide_dict(entries)
    for _index in range(count):
        current_step(r).index, key_at = NO_STEP, r.at
        key = adopt(read_key(r, op.item))
        if unlikely(type(key) is not str or watch is not None):
            watch = watch_key(r, watch, entries, key, key_at, count)
        current_step(r)[0] = Step(KEY_STEP, <PyObject*>key)
        must_show |= store_entry(entries, key, adopt(read_value(r, op.items[1])))
    if must_show:
        show(<PyObject*>entries)
    r.walk.depth -= 1
    return owned(entries)


cdef object read_named_fields(Reader* r, Shape shape, void* base, Py_ssize_t count):
    cdef Slot* slot
    cdef PyObject* value
    cdef const uint8_t* key_at
    cdef Py_ssize_t _index
    leave_c(r)
    named, watch = {}, None
    cdef bint must_show = hide_dict(named)
    for _index in range(count):
        current_step(r).index, key_at = NO_STEP, r.at
        key = adopt(read_key(r, &ANY_KEY.op))
        position = shape.positions.get(key)
        if position is None:
            if type(key) is not str or watch is not None:
                watch = watch_key(r, watch, named, key, key_at, count)
            current_step(r)[0] = Step(KEY_STEP, <PyObject*>key)
            must_show |= store_entry(named, key, adopt(read_value(r, &ANY.op)))
        else:
            slot = &shape.slots[<Py_ssize_t>position]
            name_step(r, slot.name)
            value = read_value(r, slot.op)
            value, slot_at(base, slot.offset)[0] = slot_at(base, slot.offset)[0], value
            release_if_set(value)  # the earlier value of a repeated key
    if must_show:
        show(<PyObject*>named)
    return UnknownFields(named=named) if named else None
