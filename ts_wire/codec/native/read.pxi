# Reads a value by walking its compiled plan. Every reader returns a new reference.

cdef inline PyObject* read_value(Reader* r, Op* op) except NULL:
    cdef Op* member = op.by_format[next_format(r)]
    if unlikely(member == NULL):
        unexpected(r, op, r.at)
    if member.kind <= K_BOOL:
        r.at += 1
        return new_reference(constants[r.at[-1] - 0xC0])
    return readers[member.kind](r, member)


# By plan.Kind. A call through a table is never inlined, which keeps each level's frame small.
ctypedef PyObject* (*ValueReader)(Reader*, Op*) except NULL
cdef ValueReader readers[KIND_COUNT]
readers[K_INT], readers[K_FLOAT] = read_int, read_float
readers[K_STR], readers[K_BYTES] = read_str, read_bytes
readers[K_CHOICE], readers[K_EXT] = read_choice, read_ext
readers[K_LIST] = readers[K_VAR_TUPLE] = readers[K_TUPLE] = read_sequence
readers[K_DICT], readers[K_TENSOR] = read_dict, read_tensor
readers[K_STRUCT] = readers[K_TAGGED] = read_struct
readers[K_SET], readers[K_RAW] = read_set, skip_value
readers[K_CUSTOM], readers[K_REFINED] = read_custom, read_refined


cdef inline Py_ssize_t enter(Reader* r, bint is_map) except -1:
    """Enter an array or a map, and return its length."""
    cdef FirstByte first = first_bytes[r.at[0]]
    cdef Py_ssize_t left = r.end - r.at - 1 - first.width
    cdef uint64_t length = first.length
    if first.width:
        if unlikely(left < 0):
            cut_off(r)
        length = load_number(r.at + 1, first.width)
    # Each value takes a byte at least, so headers cannot announce more than the input holds.
    if unlikely(length << is_map > <uint64_t>left):
        cut_off(r)
    r.walk.values += length << is_map
    if unlikely(r.walk.values > r.size):
        cut_off(r)
    if unlikely(may_not_descend(&r.walk)):
        refuse_entry(r)
    r.at += 1 + first.width
    descend(&r.walk)
    return length


cdef int refuse_entry(Reader* r) except -1:
    leave_c(r)
    return refuse_descent(&r.walk, r.at - r.start)


cdef inline Step* current_step(Reader* r) noexcept:
    return &r.walk.steps[r.walk.depth - 1]


cdef inline void name_step(Reader* r, PyObject* name) noexcept:
    current_step(r)[0] = Step(FIELD_STEP, name)


cdef PyObject* read_sequence(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cdef Py_ssize_t count = enter(r, False), index = 0
    cdef Step* step = current_step(r)
    if op.kind == K_TUPLE and count != op.item_count:
        unexpected(r, op, at)
    cdef bint wants_array = op.holds_prompt and r.token_arrays
    if unlikely(wants_array):
        sequence = read_id_array(r, count)
        if sequence is not None:
            r.walk.depth -= 1
            return owned(sequence)
    if count > FEWEST_BATCHED_IDS and op.item.kind >= K_STRUCT:
        hold_collector(r)
    sequence = new_hidden_list(count)
    cdef PyObject** items = items_of(<PyObject*>sequence)
    while index < count:
        if op.run != NO_RUN:
            index += read_run(r, op, items + index, count - index)
            if index == count:
                break
        step.index = index
        items[index] = read_value(r, op.items[index if op.kind == K_TUPLE else 0])
        index += 1
    show(<PyObject*>sequence)
    r.walk.depth -= 1
    if unlikely(r.frames != NULL and count == 3 and op.item.node == ANY.op.node):
        link_tensor(r, sequence)
    if unlikely(wants_array):
        return narrow_to_array(r, sequence)
    return owned(sequence if op.kind == K_LIST or op.kind == K_SET else PyList_AsTuple(sequence))


cdef Py_ssize_t unwatched_items = collisions.UNWATCHED_ITEMS


cdef PyObject* read_set(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cls = (<Compiled>op.owner).cls
    items = adopt(read_sequence(r, op))
    cdef bint is_plain = op.run == STR_RUN or (op.run == INT_RUN and size_of(<PyObject*>items) <= unwatched_items)
    if is_plain:
        return owned(PySet_New(<PyObject*>items) if cls is set else PyFrozenSet_New(<PyObject*>items))
    leave_c(r)
    return owned(ask(&r.walk, at - r.start, collisions.make_set, (cls, items)))


cdef int link_tensor(Reader* r, items) except -1:
    leave_c(r)
    (<object>r.frames).link_tensor(items)
    return 0


cdef inline object new_hidden_list(Py_ssize_t count):
    cdef PyObject* items = PyList_New(count)
    hide(items)
    return adopt(items)


cdef PyObject* read_tensor(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cdef const uint8_t* data_at
    cdef const uint8_t* body
    leave_c(r)
    if enter(r, False) != 3:
        unexpected(r, op, at)
    name_step(r, <PyObject*>"dtype")
    dtype = adopt(read_value(r, &STR.op))
    name_step(r, <PyObject*>"shape")
    shape = adopt(read_value(r, &SHAPE.op))
    name_step(r, <PyObject*>"data")
    if next_format(r) == F_EXT:
        data_at = r.at
        body = skip_scalar(r, 1)
        if body[-1] != TENSOR_EXT_CODE:
            unexpected(r, &TENSOR_DATA.op, data_at)
        data = input_of(r)[body - r.start : r.at - r.start]
    else:
        data = adopt(read_value(r, &TENSOR_DATA.op))
    r.walk.depth -= 1
    frames = None if r.frames == NULL else <object>r.frames
    return owned(ask(&r.walk, at - r.start, frame_table.make_tensor, (dtype, shape, data, frames)))


cdef struct Options:
    PyObject* limits
    bint token_arrays
    PyObject* coder


cdef inline int start_reader(
    Reader* r, Compiled root, PyObject* source, const void* data, Py_ssize_t size, Options options
) except -1:
    r.start = r.at = <const uint8_t*>data
    r.end, r.size, r.frames = r.start + size, size, NULL
    r.collector, r.token_arrays = COLLECTOR_UNTOUCHED, options.token_arrays
    r.coder = options.coder
    start_walk(&r.walk, root, options.limits, source)
    if r.coder != NULL:
        r.walk.as_msgspec, r.walk.only_checks = True, (<Decoding>r.coder).only_checks
    return 0


cdef inline int check_memory(Reader* r) except -1:
    if unlikely(costs_too_much(r.at, r.end, r.walk.bounds)):
        fail(&r.walk, faults.too_much_memory(<object>r.walk.limits), r.at - r.start)
    return 0


def decode(node, data, Py_ssize_t start, frames, limits, bint token_arrays=False, options=None):
    """Return the value that begins at `start`, and the offset after it."""
    cdef Compiled root = compiled(node)
    coder = None if options is None else Decoding(options, limits, node)
    cdef Reader r
    cdef Py_buffer view
    PyObject_GetBuffer(data, &view, PyBUF_C_CONTIGUOUS)
    try:
        if not 0 <= start <= view.len:
            raise ValueError("start lies outside the data")
        start_reader(&r, root, <PyObject*>data, view.buf, view.len, Options(<PyObject*>limits, token_arrays, or_null(coder)))
        r.at += start
        r.size -= start
        if frames is not None:
            r.frames = <PyObject*>frames
        check_memory(&r)
        try:
            value = adopt(read_value(&r, &root.op))
        finally:
            leave_c(&r)
        return value, r.at - r.start
    finally:
        PyBuffer_Release(&view)
