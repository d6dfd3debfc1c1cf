# Instances of declared classes.

cdef PyObject* read_struct(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cdef Py_ssize_t count = enter(r, op.by_format[F_MAP] != NULL)
    cdef Shape shape
    cdef void* base
    if op.kind == K_TAGGED:
        shape = read_tag(r, op, at, count)
        count -= 1
    else:
        leave_c(r)
        shape = shape_of(items_of(<PyObject*>(<Compiled>op.owner).classes)[0])
    if r.walk.depth == 1:
        r.walk.root = <PyObject*>shape.tag
    if likely(shape.is_direct):
        instance = adopt(allocate_instance(shape.cls))
        base = <void*>instance
        hide(<PyObject*>instance)
    else:
        leave_c(r)
        instance = new_hidden_list(shape.count + 1)
        base = items_of(<PyObject*>instance)
    if shape.is_map:
        unknown = read_named_fields(r, shape, base, count)
    else:
        unknown = read_positional_fields(r, shape, base, count)
    slot_at(base, shape.unknown_offset)[0] = owned(unknown)
    if shape.is_map or count < shape.count:
        fill_defaults(r, shape, base)
    show(<PyObject*>instance)
    r.walk.depth -= 1
    if unlikely(not shape.is_direct):
        return build_in_python(r, shape, instance, at)
    return owned(instance)


cdef PyObject* build_in_python(Reader* r, Shape shape, values, const uint8_t* at) except NULL:
    return owned(ask(&r.walk, at - r.start, structs.build, (shape.struct, values)))


cdef Shape read_tag(Reader* r, Op* op, const uint8_t* array_at, Py_ssize_t count):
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


cdef inline bint is_plain_list(Op* op) noexcept:
    return op.kind == K_LIST and not op.holds_prompt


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
        elif likely(at < end) and at[0] == 0x90 and is_plain_list(slot.op) and has_depth_left:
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
    cdef Py_ssize_t position
    leave_c(r)
    trailing = new_hidden_list(stop - first)
    for position in range(first, stop):
        current_step(r).index = position
        items_of(<PyObject*>trailing)[position - first] = read_value(r, &ANY.op)
    show(<PyObject*>trailing)
    return UnknownFields(trailing=trailing)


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
