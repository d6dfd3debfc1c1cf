# Reads a value by walking its compiled plan. Every reader returns a new reference.

cdef inline PyObject* read_value(Reader* r, Op* op) except NULL:
    cdef Op* member = op.by_format[next_format(r)]
    if unlikely(member == NULL):
        unexpected(r, op, r.at)
    if member.kind == K_NIL:
        r.at += 1
        return new_reference(Py_None)
    if member.kind == K_BOOL:
        r.at += 1
        return new_reference(Py_True if r.at[-1] == 0xC3 else Py_False)
    return read_member(r, member)


cdef PyObject* read_member(Reader* r, Op* op) except NULL:
    if op.kind == K_STR:
        return read_str(r)
    elif op.kind == K_INT:
        return read_int(r)
    elif op.kind == K_FLOAT:
        return read_float(r)
    elif op.kind == K_LIST or op.kind == K_VAR_TUPLE or op.kind == K_TUPLE:
        return read_sequence(r, op)
    elif op.kind == K_DICT:
        return read_dict(r, op)
    elif op.kind == K_BYTES:
        return read_bytes(r)
    elif op.kind == K_CHOICE:
        return read_choice(r, op)
    elif op.kind == K_EXT:
        return read_ext(r)
    elif op.kind == K_TENSOR:
        return read_tensor(r, op)
    return read_struct(r, op)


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
    if unlikely(r.walk.values > r.walk.bounds.max_values or r.walk.depth >= r.walk.bounds.max_depth):
        refuse_entry(r)
    r.at += 1 + first.width
    descend(&r.walk)
    return length


cdef int refuse_entry(Reader* r) except -1:
    limits = <object>r.walk.limits
    leave_c(r)
    if r.walk.values > r.walk.bounds.max_values:
        fail(&r.walk, faults.too_many_values(limits), r.at - r.start)
    return fail(&r.walk, faults.too_deep(limits), r.at - r.start)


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
    sequence = adopt(PyList_New(count))
    cdef PyObject** items = list_items(<PyObject*>sequence)
    while index < count:
        if op.run != NO_RUN:
            index += read_run(r, op, items + index, count - index)
            if index == count:
                break
        step.index = index
        items[index] = read_value(r, op.items[index if op.kind == K_TUPLE else 0])
        index += 1
    r.walk.depth -= 1
    if unlikely(r.frames != NULL and count == 3 and op.item.node == ANY.op.node):
        leave_c(r)
        (<object>r.frames).link_tensor(sequence)
    return owned(sequence if op.kind == K_LIST else tuple(sequence))


cdef PyObject* read_dict(Reader* r, Op* op) except NULL:
    cdef Py_ssize_t count = enter(r, True), _index
    cdef Step* step = current_step(r)
    cdef PyObject* key = NULL
    cdef PyObject* value = NULL
    entries = adopt(new_dict(count))
    for _index in range(count):
        step.index = NO_STEP
        key, value = read_key(r, op.item), NULL
        try:
            step[0] = Step(KEY_STEP, key)
            value = read_value(r, op.items[1])
            PyDict_SetItem(<PyObject*>entries, key, value)
        finally:
            release(key)
            release_if_set(value)
    r.walk.depth -= 1
    return owned(entries)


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


cdef inline PyObject* read_struct(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cdef Py_ssize_t count = enter(r, op.by_format[F_MAP] != NULL)
    cdef Shape shape
    cdef void* base
    if op.kind == K_TAGGED:
        shape = read_tag(r, op, at, count)
        count -= 1
    else:
        leave_c(r)
        shape = shape_of(tuple_items(<PyObject*>(<Compiled>op.owner).classes)[0])
    if r.walk.depth == 1:
        r.walk.root = <PyObject*>shape.tag
    if likely(shape.is_direct):
        instance = adopt(allocate_instance(shape.cls))
        base = <void*>instance
    else:
        leave_c(r)
        instance = adopt(PyList_New(shape.count + 1))
        base = list_items(<PyObject*>instance)
    if shape.is_map:
        unknown = read_named_fields(r, shape, base, count)
    else:
        unknown = read_positional_fields(r, shape, base, count)
    slot_at(base, shape.unknown_offset)[0] = owned(unknown)
    if shape.is_map or count < shape.count:
        fill_defaults(r, shape, base)
    r.walk.depth -= 1
    if unlikely(not shape.is_direct):
        instance = ask(&r.walk, at - r.start, structs.build, (shape.struct, instance))
    return owned(instance)


cdef inline Shape read_tag(Reader* r, Op* op, const uint8_t* array_at, Py_ssize_t count):
    cdef const uint8_t* at = r.at
    if unlikely(count == 0):
        fail(&r.walk, faults.no_tag(input_of(r), None), array_at - r.start)
    if unlikely(next_format(r) != F_STR):
        fail(&r.walk, faults.no_tag(input_of(r), at - r.start), at - r.start)
    cdef const uint8_t* body = skip_scalar(r, 0)
    cdef PyObject* shape = find_tag(op.tags, body, r.at - body)
    if likely(shape != NULL):
        return <Shape>shape
    return learn_tag(r, op, at, body)


cdef Shape learn_tag(Reader* r, Op* op, const uint8_t* at, const uint8_t* body):
    cdef uint64_t generation = tag_generation
    leave_c(r)
    tag, node = adopt(decode_utf8(r, at, body)), <object>op.node
    variant = node.find_variant(tag)
    if variant is None:
        fail(&r.walk, faults.unknown_tag(node, tag), at - r.start)
    cls = variant.cls
    cdef Shape shape = shape_of(<PyObject*>cls)
    remember_tag(<Compiled>op.owner, shape, generation)
    return shape


# Most fields hold nil, false or true: by first byte, the bit that a type needs to take it.
cdef uint8_t constant_kinds[256]
constant_kinds[0xC0], constant_kinds[0xC2], constant_kinds[0xC3] = TAKES_NIL, TAKES_BOOL, TAKES_BOOL
cdef PyObject* constants[4]
constants[0], constants[2], constants[3] = Py_None, Py_False, Py_True


cdef inline object read_positional_fields(Reader* r, Shape shape, void* base, Py_ssize_t count):
    cdef Step* step = current_step(r)
    cdef Slot* slot = shape.slots
    cdef Slot* last = slot + min(count, shape.count)
    cdef const uint8_t* at = r.at
    cdef const uint8_t* end = r.end
    cdef PyObject* value
    cdef bint has_depth_left = r.walk.depth < r.walk.bounds.max_depth
    step.index = FIELD_STEP
    while slot < last:
        if likely(at < end) and slot.takes & constant_kinds[at[0]]:
            value = new_reference(constants[at[0] - 0xC0])
            at += 1
        elif likely(at < end) and at[0] == 0x90 and slot.op.kind == K_LIST and has_depth_left:
            value = PyList_New(0)
            at += 1
        else:
            step.label, r.at = slot.name, at
            value = read_value(r, slot.op)
            at = r.at
        slot_at(base, slot.offset)[0] = value
        slot += 1
    r.at = at
    if likely(count <= shape.count):
        return None
    return read_trailing(r, shape.is_tagged + shape.count, shape.is_tagged + count)


cdef object read_trailing(Reader* r, Py_ssize_t first, Py_ssize_t stop):
    cdef list trailing = []
    cdef Py_ssize_t position
    leave_c(r)
    for position in range(first, stop):
        current_step(r).index = position
        trailing.append(adopt(read_value(r, &ANY.op)))
    return UnknownFields(trailing=trailing)


cdef object read_named_fields(Reader* r, Shape shape, void* base, Py_ssize_t count):
    cdef dict named = {}
    cdef Slot* slot
    cdef PyObject* value
    cdef Py_ssize_t _index
    for _index in range(count):
        current_step(r).index = NO_STEP
        key = adopt(read_key(r, &ANY_KEY.op))
        position = shape.positions.get(key)
        if position is None:
            current_step(r)[0] = Step(KEY_STEP, <PyObject*>key)
            named[key] = adopt(read_value(r, &ANY.op))
        else:
            slot = &shape.slots[<Py_ssize_t>position]
            name_step(r, slot.name)
            value = read_value(r, slot.op)
            value, slot_at(base, slot.offset)[0] = slot_at(base, slot.offset)[0], value
            release_if_set(value)  # the earlier value of a repeated key
    return UnknownFields(named=named) if named else None


cdef int fill_defaults(Reader* r, Shape shape, void* base) except -1:
    cdef Py_ssize_t index
    cdef Slot* slot
    for index in range(shape.count):
        slot = &shape.slots[index]
        if slot_at(base, slot.offset)[0] != NULL:
            continue
        if slot.default != NULL:
            default = <object>slot.default
        elif slot.factory == <PyObject*>&PyList_Type:
            default = []
        else:
            leave_c(r)
            name_step(r, slot.name)
            default = ask(&r.walk, r.at - r.start, structs.default_of, (shape.fields[index],))
        slot_at(base, slot.offset)[0] = owned(default)
    return 0


cdef inline int start_reader(
    Reader* r, Compiled root, PyObject* source, const void* data, Py_ssize_t size, PyObject* limits
) except -1:
    r.start = r.at = <const uint8_t*>data
    r.end, r.size, r.frames = r.start + size, size, NULL
    r.collector = COLLECTOR_UNTOUCHED
    return start_walk(&r.walk, root, limits, source)


def decode(node, data, Py_ssize_t start, frames, limits):
    """Return the value that begins at `start`, and the offset after it."""
    cdef Compiled root = compiled(node)
    cdef Reader r
    cdef Py_buffer view
    PyObject_GetBuffer(data, &view, PyBUF_C_CONTIGUOUS)
    try:
        if not 0 <= start <= view.len:
            raise ValueError("start lies outside the data")
        start_reader(&r, root, <PyObject*>data, view.buf, view.len, <PyObject*>limits)
        r.at += start
        r.size -= start
        if frames is not None:
            r.frames = <PyObject*>frames
        try:
            value = adopt(read_value(&r, &root.op))
        finally:
            leave_c(&r)
        return value, r.at - r.start
    finally:
        PyBuffer_Release(&view)
