# Instances of declared classes.

cdef PyObject* read_struct(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cdef bint is_map = op.by_format[F_MAP] != NULL
    cdef Py_ssize_t count = enter(r, is_map)
    cdef Shape shape
    cdef void* base
    if op.kind == K_STRUCT:
        shape = <Shape>(op.shape if likely(op.shape != NULL) else load_op_shape(r, op))
    elif is_map:
        shape = find_map_tag(r, op, at, &count)
    else:
        if unlikely(count == 0):
            fail(&r.walk, faults.no_tag(<object>op.node, input_of(r), None), at - r.start)
        shape = read_tag(r, op)
        count -= 1
    if r.walk.depth == 1:
        r.walk.root = <PyObject*>shape.tag
    if likely(shape.is_direct):
        instance = adopt(allocate_hidden(shape.cls))
        base = <void*>instance
    else:
        instance = new_hidden_list(shape.count + 1)
        base = items_of(<PyObject*>instance)
    if is_map:
        unknown = read_named_fields(r, op, shape, base, count)
    else:
        unknown = read_positional_fields(r, shape, base, count)
    if shape.unknown_offset != NO_OFFSET:
        slot_at(base, shape.unknown_offset)[0] = owned(unknown)
    if is_map or count < shape.count:
        fill_defaults(r, shape, base)
    r.walk.depth -= 1
    if unlikely(r.walk.only_checks):
        return new_reference(Py_None)
    if unlikely(not shape.is_direct):
        return owned(unknown) if shape.is_typed_dict else build_from_values(r, shape, instance, at)
    show_struct(shape, <PyObject*>instance)
    if unlikely(shape.post_init is not None):
        run_post_init(r, shape, instance, at)
    return owned(instance)


cdef PyObject* load_op_shape(Reader* r, Op* op) except NULL:
    leave_c(r)
    shape = declared_shape((<object>op.node).declarations[0])
    op.shape = <PyObject*>shape
    return op.shape


cdef inline void show_struct(Shape shape, PyObject* instance) noexcept:
    """A msgspec Struct that holds no container stays hidden: storing one in it will show it."""
    cdef Py_ssize_t index
    if not shape.is_tracked:
        return
    if shape.is_msgspec_struct:
        for index in range(shape.count):
            if may_be_in_cycle(slot_at(instance, shape.slots[index].offset)[0]):
                break
        else:
            return
    show(instance)


cdef int run_post_init(Reader* r, Shape shape, instance, const uint8_t* at) except -1:
    leave_c(r)
    try:
        shape.post_init(instance)
    except Exception as error:
        refuse(&r.walk, at - r.start, structs.refusal, (shape.struct, error), error)
    return 0


cdef PyObject* build_from_values(Reader* r, Shape shape, values, const uint8_t* at) except NULL:
    """The list of values is still hidden, so no Python code can change it."""
    cdef Py_ssize_t index
    leave_c(r)
    if not shape.is_dataclass:
        show(<PyObject*>values)
        return owned(ask(&r.walk, at - r.start, structs.build, (shape.struct, values)))
    instance = adopt(allocate_instance(shape.cls))
    try:
        for index in range(shape.count):
            PyObject_GenericSetAttr(instance, shape.slots[index].attribute, items_of(<PyObject*>values)[index])
    except Exception as error:
        refuse(&r.walk, at - r.start, structs.refusal, (shape.struct, error), error)
    if shape.post_init is not None:
        run_post_init(r, shape, instance, at)
    return owned(instance)


cdef Shape read_tag(Reader* r, Op* op):
    cdef const uint8_t* at = r.at
    if unlikely(next_format(r) != op.tag_format):
        fail(&r.walk, faults.no_tag(<object>op.node, input_of(r), at - r.start), at - r.start)
    cdef const uint8_t* body = skip_scalar(r, 0)
    if op.tag_format == F_INT:
        body = at
    cdef PyObject* shape = find_tag(op.tags, body, r.at - body)
    if likely(shape != NULL):
        return <Shape>shape
    return learn_tag(r, op, at)


cdef Shape learn_tag(Reader* r, Op* op, const uint8_t* at):
    cdef uint64_t generation = tag_generation
    leave_c(r)
    r.at = at
    tag, node = adopt(read_value(r, &ANY.op)), <object>op.node
    variant = node.find_variant(tag)
    if variant is None:
        fail(&r.walk, faults.unknown_tag(node, tag), at - r.start)
    cdef Shape shape = declared_shape(variant)
    # An integer in a wider form than it needs comes here each time.
    if find_tag(op.tags, shape.tag_bytes, len(shape.tag_bytes)) == NULL:
        remember_tag(<Compiled>op.owner, shape, generation)
    return shape


cdef inline object read_positional_fields(Reader* r, Shape shape, void* base, Py_ssize_t count):
    cdef Step* step = current_step(r)
    cdef Slot* slot = shape.slots
    cdef Slot* last = slot + min(count, shape.count)
    cdef const uint8_t* at = r.at
    cdef const uint8_t* end = r.end
    cdef const uint8_t* nils
    cdef PyObject* value
    step.index = FIELD_STEP
    while slot < last:
        # Most fields of a large struct are unused, so nils come in runs.
        nils = at
        while slot < last and likely(at < end) and at[0] == 0xC0 and likely(slot.takes & TAKES_NIL):
            slot_at(base, slot.offset)[0] = Py_None
            at += 1
            slot += 1
        retain_none(at - nils)
        if slot == last:
            break
        if likely(at < end) and slot.takes & constant_kinds[at[0]]:
            value = new_reference(constants[at[0] - 0xC0])
            at += 1
        else:
            value = load_short(r, &at, slot.takes) if likely(end - at >= SHORT_VALUE) else NULL
            if value == NULL:
                step.label, r.at = slot.name, at
                value = read_value(r, slot.op)
                at = r.at
        slot_at(base, slot.offset)[0] = value
        slot += 1
    r.at = at
    if likely(count <= shape.count):
        return None
    return read_trailing(r, shape, shape.is_tagged + shape.count, shape.is_tagged + count)


cdef object read_trailing(Reader* r, Shape shape, Py_ssize_t first, Py_ssize_t stop):
    cdef Py_ssize_t position
    if not shape.is_wire:
        for position in range(first, stop):
            current_step(r).index = position
            if shape.forbids_unknown:
                leave_c(r)
                fail(&r.walk, faults.too_many_fields(shape.count, stop - shape.is_tagged), r.at - r.start)
            skip(r)
        return None
    leave_c(r)
    trailing = new_hidden_list(stop - first)
    for position in range(first, stop):
        current_step(r).index = position
        items_of(<PyObject*>trailing)[position - first] = read_value(r, &ANY.op)
    show(<PyObject*>trailing)
    return UnknownFields(trailing=trailing)


cdef int fill_defaults(Reader* r, Shape shape, void* base) except -1:
    cdef Slot* slot = shape.slots
    cdef Slot* last = slot + shape.count
    cdef PyObject** place
    while slot < last:
        place = slot_at(base, slot.offset)
        if place[0] == NULL:
            place[0] = new_reference(slot.default) if likely(slot.default != NULL) else make_default(r, shape, slot)
        slot += 1
    return 0


cdef PyObject* make_default(Reader* r, Shape shape, Slot* slot) except NULL:
    if slot.factory == <PyObject*>&PyList_Type:
        return PyList_New(0)
    if slot.factory == <PyObject*>&PySet_Type:
        return owned(set())
    if slot.factory == <PyObject*>&PyDict_Type:
        return owned({})
    if r.walk.only_checks and slot.factory != Py_None:
        return new_reference(Py_None)
    leave_c(r)
    name_step(r, slot.name)
    field = shape.fields[slot - shape.slots]
    return owned(ask(&r.walk, r.at - r.start, structs.default_of, (field, shape.as_msgspec)))
