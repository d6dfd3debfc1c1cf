# Builds a plain dataclass from keywords without running its `__init__`, which would only store
# them. Any other call, and any call after the class was modified, takes Python's usual way.

cdef int speed_up_constructor(Shape shape) except -1:
    cls = shape.cls
    is_plain = structs.only_stores_fields(cls) and structs.post_init_of(cls) is None
    if shape.is_direct and is_plain and shape.offsets == slot_offsets(shape):
        # Looking the class's attributes up, as above, gives it a version. Any change takes it away.
        shape.version = type_version(<PyObject*>cls)
    else:
        shape.version = 0
    set_constructor(<PyObject*>cls, <void*>construct if shape.version else NULL)
    return 0


cdef PyObject* construct(
    PyObject* cls, PyObject** arguments, size_t flags, PyObject* names
) except NULL:
    cdef Shape shape = shape_of(cls)
    cdef Py_ssize_t positional = PyVectorcall_NARGS(flags)
    if unlikely(shape.version != type_version(cls)):
        speed_up_constructor(shape)
    elif likely(positional == 0 and shape.version):
        instance = adopt(allocate_instance(<object>cls))
        if likely(store_keywords(shape, <PyObject*>instance, arguments, names)):
            hide(<PyObject*>instance)  # a default's factory may be any Python code
            store_defaults(shape, <PyObject*>instance)
            show(<PyObject*>instance)
            return owned(instance)
    values, options = call_arguments(arguments, positional, names)
    return call_type(cls, values, options)


cdef inline bint store_keywords(
    Shape shape, PyObject* instance, PyObject** arguments, PyObject* names
) noexcept:
    """Return whether each keyword is a field, and each required field has a keyword."""
    cdef Py_ssize_t given, index = 0, tries, required = 0
    cdef PyObject** place
    for given in range(0 if names == NULL else size_of(names)):
        # Keywords mostly come in declared order, so the search goes on from the last one.
        for tries in range(shape.count):
            if shape.slots[index].attribute == items_of(names)[given]:
                break
            index = index + 1 if index + 1 < shape.count else 0
        else:
            return False
        place = slot_at(instance, shape.slots[index].offset)
        if unlikely(place[0] != NULL):
            return False
        place[0] = new_reference(arguments[given])
        required += shape.slots[index].default == NULL and shape.slots[index].factory == Py_None
    return required == shape.required_count


cdef inline int store_defaults(Shape shape, PyObject* instance) except -1:
    cdef Slot* slot
    cdef Py_ssize_t index
    slot_at(instance, shape.unknown_offset)[0] = new_reference(Py_None)
    for index in range(shape.count):
        slot = &shape.slots[index]
        if slot_at(instance, slot.offset)[0] != NULL:
            continue
        if likely(slot.default != NULL):
            slot_at(instance, slot.offset)[0] = new_reference(slot.default)
        else:
            slot_at(instance, slot.offset)[0] = owned((<object>slot.factory)())
    return 0
