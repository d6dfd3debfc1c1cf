# Writes a value by walking its compiled plan. Values arrive borrowed, and Python code that runs
# meanwhile may drop them, so whatever can reach Python holds its own reference first.

cdef inline uint8_t* try_plain(uint8_t* at, uint8_t* end, Op* op, PyObject* value) noexcept:
    """Return the cursor after a plain scalar, or NULL if `value` is for write_value."""
    return store_plain(at, op.takes, value) if likely(end - at >= PLAIN_ROOM) else NULL


cdef int write_value(Writer* w, Op* op, PyObject* value) except -1:
    reserve(w, PLAIN_ROOM)
    cdef uint8_t* after = store_plain(w.at, op.takes, value)
    if after == NULL:
        return write_other(w, op, value)
    w.at = after
    return 0


cdef inline bint is_empty_list(Writer* w, Op* op, PyObject* value) noexcept:
    """Unused columns are many, and each is one byte."""
    return (
        op.kind == K_LIST
        and type_of(value) == &PyList_Type
        and size_of(value) == 0
        and w.walk.depth < w.walk.bounds.max_depth
    )


cdef inline int write_nonplain(Writer* w, Op* op, PyObject* value) except -1:
    """Like write_value, but quicker for a list and slower for a scalar."""
    cdef Op* as_array = op.by_format[F_ARRAY]
    if type_of(value) == &PyList_Type and as_array != NULL and as_array.kind == K_LIST:
        held = <object>value
        return write_sequence(w, as_array, <PyObject*>held)
    return write_value(w, op, value)


cdef int write_other(Writer* w, Op* op, PyObject* borrowed) except -1:
    cdef PyTypeObject* cls = type_of(borrowed)
    cdef Op* as_array = op.by_format[F_ARRAY]
    cdef Op* as_map = op.by_format[F_MAP]
    value = <object>borrowed
    if cls == &PyList_Type or cls == &PyTuple_Type:
        if as_array != NULL and (
            as_array.kind == K_LIST
            or as_array.kind == K_VAR_TUPLE
            or (as_array.kind == K_TUPLE and as_array.item_count == size_of(borrowed))
        ):
            return write_sequence(w, as_array, borrowed)
    elif cls == &PyDict_Type:
        if as_map != NULL and as_map.kind == K_DICT:
            return write_dict(w, as_map, borrowed)
    elif cls == &PyBytes_Type:
        if op.takes & TAKES_BYTES:
            return write_binary(w, value, False, 0)
    elif cls == &PyUnicode_Type:
        if op.takes & TAKES_STR or is_choice(op.by_format[F_STR], value):
            return write_str(w, value)
    elif (cls == &PyLong_Type and op.takes & TAKES_INT) or is_choice(op.by_format[F_INT], value):
        return write_int(w, &INT.op, borrowed)
    elif is_declared(as_array, cls) or is_declared(as_map, cls):
        return write_struct(w, shape_of(<PyObject*>cls), borrowed)
    return write_adapted(w, op, value)


cdef inline bint is_choice(Op* member, value) except -1:
    if member == NULL or member.kind != K_CHOICE:
        return False
    cdef Compiled choice = <Compiled>member.owner
    cls = type(value)
    if cls is str or cls is int or (cls is choice.enum and isinstance(value, int)):
        return value in choice.choices
    return False


cdef inline bint is_declared(Op* member, PyTypeObject* cls) noexcept:
    if member == NULL or (member.kind != K_STRUCT and member.kind != K_TAGGED):
        return False
    return PyType_IsSubtype(cls, <PyTypeObject*>items_of(<PyObject*>(<Compiled>member.owner).classes)[0])


cdef tuple adapted(Writer* w, Op* op, value):
    return ask(&w.walk, 0, adapt, (<object>op.node, value, <object>w.walk.limits))


cdef int write_adapted(Writer* w, Op* op, value) except -1:
    node, plain = adapted(w, op, value)
    cdef Compiled member = compiled(node)
    cdef int kind = member.op.kind
    if kind == K_TENSOR:
        return write_tensor(w, plain)
    if kind == K_EXT:
        return write_binary(w, plain.data, True, plain.code)
    if kind == K_BYTES:
        return write_binary(w, plain, False, 0)
    if kind == K_STRUCT or kind == K_TAGGED:
        return write_struct(w, shape_of(<PyObject*>type_of(<PyObject*>plain)), <PyObject*>plain)
    if kind == K_FRAME:
        plain = ask(&w.walk, 0, frame_table.keep_frame, (frames_of(w), plain))
        member = INT
    elif type(plain) is memoryview:
        return write_int_array(w, plain)
    return write_value(w, &member.op, <PyObject*>plain)


cdef object frames_of(Writer* w):
    if w.frames == NULL and w.wants_frames:
        w.frames = owned(frame_table.FrameWriter())
    return None if w.frames == NULL else <object>w.frames


cdef inline Step* open_container(Writer* w, Py_ssize_t count, bint is_map) except NULL:
    w.walk.values += 2 * count if is_map else count
    if unlikely(w.walk.values > w.walk.bounds.max_values or w.walk.depth >= w.walk.bounds.max_depth):
        refuse_container(w)
    reserve(w, 0)
    w.at = store_count(w.at, count, is_map)
    return descend(&w.walk)


cdef int refuse_container(Writer* w) except -1:
    limits = <object>w.walk.limits
    if w.walk.values > w.walk.bounds.max_values:
        fail(&w.walk, faults.too_many_values(limits), 0)
    return fail(&w.walk, faults.too_deep_to_encode(limits), 0)


cdef int refuse_change(Writer* w, Step* step) except -1:
    step.index = NO_STEP
    return fail(&w.walk, faults.changed(), 0)


cdef int write_sequence(Writer* w, Op* op, PyObject* sequence) except -1:
    cdef Py_ssize_t count = size_of(sequence), index = 0
    cdef Step* step = open_container(w, count, False)
    while index < count:
        if op.run != NO_RUN:
            index += write_run(w, op, items_of(sequence) + index, count - index)
            if index == count:
                break
        step.index = index
        write_value(w, op.items[index if op.kind == K_TUPLE else 0], items_of(sequence)[index])
        if unlikely(size_of(sequence) != count):
            refuse_change(w, step)
        index += 1
    w.walk.depth -= 1
    return 0


cdef int write_dict(Writer* w, Op* op, PyObject* entries) except -1:
    cdef Py_ssize_t count = PyDict_GET_SIZE(entries), position = 0, _written
    cdef Step* step = open_container(w, count, True)
    cdef PyObject* key
    cdef PyObject* value
    cdef uint8_t* after
    step.index = KEY_STEP
    for _written in range(count):
        if unlikely(not PyDict_Next(entries, &position, &key, &value)):
            refuse_change(w, step)
        after = try_plain(w.at, w.end, op.item, key)
        if likely(after != NULL):
            after = try_plain(after, w.end, op.items[1], value)
        if likely(after != NULL):
            w.at = after
            continue
        write_entry(w, op, step, key, value)
        if unlikely(PyDict_GET_SIZE(entries) != count):
            refuse_change(w, step)
    w.walk.depth -= 1
    return 0


cdef inline int write_entry(Writer* w, Op* op, Step* step, PyObject* key, PyObject* value) except -1:
    held_key, held_value = <object>key, <object>value
    step.label = key
    write_value(w, op.item, <PyObject*>held_key)
    return write_nonplain(w, op.items[1], <PyObject*>held_value)


cdef int write_tensor(Writer* w, tensor) except -1:
    dtype, shape = tensor.dtype, tensor.shape
    open_container(w, 3, False)
    write_value(w, &STR.op, <PyObject*>dtype)
    write_value(w, &SHAPE.op, <PyObject*>shape)
    data = frame_table.tensor_data(frames_of(w), tensor)
    if type(data) is int:
        write_value(w, &INT.op, <PyObject*>data)
    else:
        write_binary(w, data, True, TENSOR_EXT_CODE)
    w.walk.depth -= 1
    return 0


cdef inline int write_struct(Writer* w, Shape shape, PyObject* instance) except -1:
    if w.walk.depth == 0:
        w.walk.root = <PyObject*>shape.tag
    if unlikely(not shape.is_direct or slot_at(instance, shape.unknown_offset)[0] != Py_None):
        return write_irregular_struct(w, shape, <object>instance)
    write_fields(w, shape, instance, 0)
    w.walk.depth -= 1
    return 0


cdef inline Step* write_fields(Writer* w, Shape shape, void* base, Py_ssize_t extras) except NULL:
    """Open a struct and write its declared fields, which lie at their offsets from `base`."""
    cdef Step* step = open_container(w, shape.is_tagged + shape.count + extras, shape.is_map)
    cdef Slot* slot = shape.slots
    cdef Slot* last = slot + shape.count
    cdef PyObject* value
    cdef uint8_t* after
    write_raw(w, <PyObject*>shape.packed_tag)
    cdef uint8_t* at = w.at
    # A map's fields all take the slow way, which writes their names.
    cdef uint8_t* end = at if shape.is_map else w.end
    step.index = FIELD_STEP
    while slot < last:
        value = slot_at(base, slot.offset)[0]
        if unlikely(value == NULL):
            value = <PyObject*>missing
        after = try_plain(at, end, slot.op, value)
        if after == NULL and at < end and is_empty_list(w, slot.op, value):
            at[0] = 0x90
            after = at + 1
        elif after == NULL:
            w.at, step.label = at, slot.name
            if shape.is_map:
                write_raw(w, tuple_items(<PyObject*>shape.packed_names)[slot - shape.slots])
            write_nonplain(w, slot.op, value)
            after = w.at
            end = after if shape.is_map else w.end
        at = after
        slot += 1
    w.at = at
    return step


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


cdef inline PyObject* write_payload(
    Writer* w, Compiled root, Shape shape, PyObject* value, PyObject* limits
) except NULL:
    """Return the bytes of `value`. A caller that knows its class passes the Shape."""
    start_walk(&w.walk, root, limits, NULL)
    take_buffer(w)
    try:
        if shape is None:
            write_value(w, &root.op, value)
        else:
            write_struct(w, shape, value)
        if unlikely(w.at - w.start > w.walk.bounds.max_bytes):
            fail(&w.walk, faults.too_large(<object>limits), 0)
        return PyBytes_FromStringAndSize(<char*>w.start, w.at - w.start)
    except WireError as error:
        raise error.with_traceback(None)  # its path says more than a frame for each level would
    finally:
        return_buffer(w)


def encode(node, value, frames, limits):
    """Return the payload for `value`. Without `frames`, tensors go inline."""
    cdef Writer w
    w.wants_frames = False
    w.frames = NULL if frames is None else <PyObject*>frames
    return adopt(write_payload(&w, compiled(node), None, <PyObject*>value, <PyObject*>limits))
