# Writes a value by walking its compiled plan. Values arrive borrowed, and Python code that runs
# meanwhile may drop them, so whatever can reach Python holds its own reference first.

cdef inline uint8_t* try_plain(uint8_t* at, uint8_t* end, Op* op, PyObject* value) noexcept:
    """Return the cursor after a plain scalar, or NULL if `value` is for write_value."""
    return store_plain(at, op.takes, value) if likely(end - at >= PLAIN_ROOM) else NULL


ctypedef int (*ValueWriter)(Writer*, Op*, PyObject*) except -1


cdef inline int write_value(Writer* w, Op* op, PyObject* value) except -1:
    # The choice is made in a call of its own, so that a level of a deep value is one frame.
    return writer_for(w, op, value)(w, op, value)


cdef ValueWriter writer_for(Writer* w, Op* op, PyObject* value) noexcept:
    cdef PyTypeObject* cls = type_of(value)
    cdef Op* as_array = op.by_format[F_ARRAY]
    cdef Op* as_map = op.by_format[F_MAP]
    if cls == &PyList_Type or cls == &PyTuple_Type:
        if as_array != NULL and (
            as_array.kind == K_LIST
            or as_array.kind == K_VAR_TUPLE
            or as_array.kind == K_SET
            or (as_array.kind == K_TUPLE and as_array.item_count == size_of(value))
        ):
            return write_sequence
    elif cls == &PyDict_Type:
        if as_map != NULL and as_map.kind == K_DICT:
            return write_dict
    elif cls == &PySet_Type or cls == &PyFrozenSet_Type:
        if as_array != NULL and as_array.unordered and as_array.kind != K_REFINED and not is_ordered(w):
            return write_set
    elif w.coder == NULL and (is_declared(as_array, cls) or is_declared(as_map, cls)):
        return write_instance
    return write_other if w.coder == NULL else write_by_class


cdef int write_other(Writer* w, Op* op, PyObject* borrowed) except -1:
    """Write what is neither a built-in container nor a declared struct."""
    cdef PyTypeObject* cls = type_of(borrowed)
    value = <object>borrowed
    reserve(w, PLAIN_ROOM)
    cdef uint8_t* after = store_plain(w.at, op.takes, borrowed)
    if after != NULL:
        w.at = after
        return 0
    if cls == &PyBytes_Type:
        if op.takes & TAKES_BYTES:
            return write_binary(w, value, False, 0)
    elif cls == &PyUnicode_Type:
        if op.takes & TAKES_STR or is_choice(op.by_format[F_STR], value):
            return write_str(w, value)
    elif (cls == &PyLong_Type and op.takes & TAKES_INT) or is_choice(op.by_format[F_INT], value):
        return write_int(w, &INT.op, borrowed)
    elif <PyObject*>cls == <PyObject*>array_type and holds_ints(op.by_format[F_ARRAY]):
        if value.typecode == "i":
            return write_int_array(w, value)
    elif shape_in(op, cls) != NULL:
        return write_struct(w, <Shape>shape_in(op, cls), borrowed)
    return write_adapted(w, op, value)


cdef inline bint holds_ints(Op* member) noexcept:
    return member != NULL and member.run == INT_RUN


cdef inline bint is_choice(Op* member, value) except -1:
    if member == NULL or member.kind != K_CHOICE:
        return False
    cdef Compiled choice = <Compiled>member.owner
    cls = type(value)
    if cls is str or cls is int or (cls is choice.enum and isinstance(value, int)):
        return value in choice.choices
    return False


cdef inline bint is_declared(Op* member, PyTypeObject* cls) noexcept:
    if member == NULL or not member.has_wire_class or not cls.tp_flags & Py_TPFLAGS_HEAPTYPE:
        return False
    return PyType_IsSubtype(cls, <PyTypeObject*>items_of(<PyObject*>(<Compiled>member.owner).classes)[0])


cdef tuple adapted(Writer* w, Op* op, value):
    return ask(&w.walk, 0, adapt, (<object>op.node, value, <object>w.walk.limits))


cdef int write_adapted(Writer* w, Op* op, value) except -1:
    node, plain = adapted(w, op, value)
    return write_plain_form(w, node, plain)


cdef int write_plain_form(Writer* w, node, plain) except -1:
    """Write what `adapt` or `stand_in` has made of a value."""
    cdef Compiled member = compiled(node)
    cdef int kind = member.op.kind
    if kind == K_TENSOR:
        return write_tensor(w, plain)
    if kind == K_EXT:
        return write_binary(w, plain.data, True, plain.code)
    if kind == K_BYTES:
        return write_binary(w, plain, False, 0)
    if kind == K_RAW:
        plain = bytes(plain)
        check_room(w, len(plain))
        return write_raw(w, <PyObject*>plain)
    if kind == K_STRUCT or kind == K_TAGGED:
        return write_struct(w, declared_shape(node.declarations[0]), <PyObject*>plain)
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
    if unlikely(may_not_descend(&w.walk)):
        refuse_descent(&w.walk, 0)
    reserve(w, 0)
    w.at = store_count(w.at, count, is_map)
    return descend(&w.walk)


cdef int refuse_change(Writer* w, Step* step) except -1:
    step.index = NO_STEP
    return fail(&w.walk, faults.changed(), 0)


cdef enum:
    STRUCTS_AHEAD = 4  # how far ahead the structs of a list are prefetched
    FEWEST_IN_RUN = 5  # with fewer untyped items, choosing a loop takes longer than it saves


cdef int write_sequence(Writer* w, Op* op, PyObject* sequence) except -1:
    op, _held = op.by_format[F_ARRAY], <object>sequence
    cdef Py_ssize_t count = size_of(sequence), index = 0
    cdef Step* step = open_container(w, count, False)
    cdef char* ahead
    cdef uint8_t* after
    while index < count:
        if count < FEWEST_IN_RUN and op.run == ANY_RUN:
            after = try_plain(w.at, w.end, op.item, items_of(sequence)[index])
            if after != NULL:
                w.at = after
                index += 1
                continue
        elif op.run != NO_RUN and not type_of(items_of(sequence)[index]).tp_flags & Py_TPFLAGS_HEAPTYPE:
            index += write_run(w, op, items_of(sequence) + index, count - index)
            if index == count:
                break
        elif index + STRUCTS_AHEAD < count:
            ahead = <char*>items_of(sequence)[index + STRUCTS_AHEAD]
            prefetch(ahead)
            prefetch(ahead + 64)
            prefetch(ahead + 128)
        step.index = index
        write_value(w, op.items[index if op.kind == K_TUPLE else 0], items_of(sequence)[index])
        if unlikely(size_of(sequence) != count):
            refuse_change(w, step)
        index += 1
    w.walk.depth -= 1
    return 0


cdef int write_set(Writer* w, Op* op, PyObject* items) except -1:
    if write_small_set(w, op.by_format[F_ARRAY], items):
        return 0
    if PySet_GET_SIZE(items) > w.walk.bounds.max_values:
        fail(&w.walk, faults.too_many_values(<object>w.walk.limits), 0)
    listed = list(<object>items)
    return write_sequence(w, op, <PyObject*>listed)


cdef bint write_small_set(Writer* w, Op* op, PyObject* items) noexcept:
    """Write a set of a few plain scalars, such as stop tokens, with no list in between."""
    cdef PyObject* found[SMALL_SET + 1]
    cdef Py_ssize_t count = small_set_items(items, found), index
    if count < 0 or w.end - w.at < PLAIN_ROOM or not has_room_for(&w.walk, count):
        return False
    cdef uint8_t* at = store_count(w.at, count, False)
    for index in range(count):
        at = try_plain(at, w.end, op.item, found[index])
        if at == NULL:
            return False
    w.at = at
    w.walk.values += count
    return True


cdef struct Entry:  # how far a walk through a dict has come
    PyObject* key
    PyObject* value
    Py_ssize_t position
    Py_ssize_t left


cdef int write_dict(Writer* w, Op* op, PyObject* entries) except -1:
    op, held = op.by_format[F_MAP], <object>entries
    if unlikely(is_ordered(w)):
        held = <dict>ask(&w.walk, 0, stand_ins.in_order, (held, (<Encoding>w.coder).options))
        entries = <PyObject*>held
    cdef Py_ssize_t count = PyDict_GET_SIZE(entries)
    cdef Step* step = open_container(w, count, True)
    cdef Entry entry = Entry(NULL, NULL, 0, count)
    step.index = KEY_STEP
    while not write_plain_entries(w, op, entries, &entry):
        write_entry(w, op, step, entry.key, entry.value)
        if unlikely(PyDict_GET_SIZE(entries) != count):
            refuse_change(w, step)
    if unlikely(entry.left):
        refuse_change(w, step)
    w.walk.depth -= 1
    return 0


cdef bint write_plain_entries(Writer* w, Op* op, PyObject* entries, Entry* entry) noexcept:
    """Write entries of plain values. Return whether that was all, or else leave the next in `entry`."""
    cdef uint8_t* after
    while entry.left and PyDict_Next(entries, &entry.position, &entry.key, &entry.value):
        entry.left -= 1
        after = try_plain(w.at, w.end, op.item, entry.key)
        if unlikely(after == NULL or w.end - after < PLAIN_ROOM):
            return False
        if type_of(entry.value) == &PyList_Type:
            after = store_short_list(&w.walk, after, op.items[1].takes, entry.value)
        else:
            after = store_plain(after, op.items[1].takes, entry.value)
        if after == NULL:
            return False
        w.at = after
    return True


cdef inline int write_entry(Writer* w, Op* op, Step* step, PyObject* key, PyObject* value) except -1:
    held_key, held_value = <object>key, <object>value
    step.label = key
    write_key(w, op.item, <PyObject*>held_key)
    return write_value(w, op.items[1], <PyObject*>held_value)


cdef int write_key(Writer* w, Op* op, PyObject* key) except -1:
    cdef uint8_t* after = try_plain(w.at, w.end, op, key)
    if after != NULL:
        w.at = after
        return 0
    if w.coder != NULL and PyUnicode_Check(key):
        text = str.__str__(<object>key)  # msgspec takes a subclass as a key, though not as a value
        return write_value(w, op, <PyObject*>text)
    return write_value(w, op, key)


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


cdef inline PyObject* write_payload(
    Writer* w, Compiled root, PyObject* value, PyObject* limits, PyObject* into=NULL, Py_ssize_t offset=0
) except NULL:
    start_walk(&w.walk, root, limits, NULL)
    w.walk.as_msgspec = w.coder != NULL
    take_buffer(w)
    try:
        write_value(w, &root.op, value)
        if unlikely(w.at - w.start > w.walk.bounds.max_bytes):
            fail(&w.walk, faults.too_large(<object>limits), 0)
        return PyBytes_FromStringAndSize(<char*>w.start, w.at - w.start if into == NULL else 0)
    except WireError as error:
        raise error.with_traceback(None)  # its path says more than a frame for each level would
    finally:
        try:
            if into != NULL:
                copy_into(<object>into, offset, w.start, w.at - w.start)
        finally:
            return_buffer(w)


cdef int copy_into(buffer, Py_ssize_t offset, const uint8_t* payload, Py_ssize_t size) except -1:
    """The twin of stand_ins.copy_into."""
    cdef Py_ssize_t before = size_of(<PyObject*>buffer)
    if offset > PY_SSIZE_T_MAX - size:
        raise MemoryError
    PyByteArray_Resize(buffer, offset + size)
    if offset > before:
        memset(PyByteArray_AS_STRING(buffer) + before, 0, offset - before)
    if size:
        memcpy(PyByteArray_AS_STRING(buffer) + offset, payload, size)
    return 0


def encode(node, value, frames, limits, options=None, into=None):
    """Return the payload for `value`. See the reference's `encode` for the arguments."""
    cdef Writer w
    cdef bytearray buffer = None
    cdef Py_ssize_t offset = 0
    coder = None if options is None else Encoding(options, limits)
    if into is not None:
        buffer, offset = into
        if offset < 0:
            raise ValueError("the offset is negative")
    w.wants_frames = False
    w.frames, w.coder = or_null(frames), or_null(coder)
    return adopt(write_payload(&w, compiled(node), <PyObject*>value, <PyObject*>limits, or_null(buffer), offset))
