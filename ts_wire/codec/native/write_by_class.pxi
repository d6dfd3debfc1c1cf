# Writing for ts_wire.msgpack, where a value's class decides. stand_ins.py says how that works,
# and is asked about all that is not common enough to be here.

cdef enum:  # stand_ins.Handling
    H_SCALAR, H_LIST, H_DICT, H_TUPLE, H_SET, H_STRUCT, H_WIRE, H_BUFFER, H_EXT, H_RAW, H_ENUM
    H_DELEGATED, H_NAMED_TUPLE, H_OBJECT, H_HOOK


cdef class Encoding:
    """An EncodeOptions and its limits."""
    cdef object options, limits, enc_hook
    cdef bint check, is_ordered

    def __cinit__(self, options, limits):
        self.options, self.limits, self.enc_hook = options, limits, options.enc_hook
        self.check, self.is_ordered = options.check, options.order is not None


cdef inline bint is_ordered(Writer* w) noexcept:
    return w.coder != NULL and (<Encoding>w.coder).is_ordered


cdef class KnownClass:
    cdef object cls
    cdef int handling
    cdef bint was_not_flat  # once, so the short cut of flat.pxi is not tried again
    cdef Shape shape, checked_shape  # of a H_STRUCT, once they are needed


# Like class_entries, for any class.
cdef PyObject* known_classes[1 << CLASS_BITS]


cdef inline PyObject* known_class(PyTypeObject* cls) except NULL:
    """Return the KnownClass, which is borrowed until Python code next runs."""
    cdef PyObject* known = known_classes[class_place(<PyObject*>cls)]
    if likely(known != NULL and <PyObject*>(<KnownClass>known).cls == <PyObject*>cls):
        return known
    return learn_class(<object>cls)


cdef PyObject* learn_class(cls) except NULL:
    cdef KnownClass known = KnownClass.__new__(KnownClass)
    cdef size_t place = class_place(<PyObject*>cls)
    known.cls, known.handling = cls, stand_ins.handling_of(cls)
    cdef PyObject* evicted = known_classes[place]
    known_classes[place] = owned(known)
    if evicted == NULL:
        return <PyObject*>known
    release(evicted)  # which may run any code, so the table is asked again
    known = None
    return known_class(<PyTypeObject*>cls)


cdef inline Shape shape_of_known(KnownClass known, bint check):
    cdef Shape shape = known.checked_shape if check else known.shape
    return shape if likely(shape is not None) else load_known_shape(known, check)


cdef Shape load_known_shape(KnownClass known, bint check):
    cdef Shape shape = declared_shape(stand_ins.declaration_for(known.cls, check))
    if check:
        known.checked_shape = shape
    else:
        known.shape = shape
    return shape


cdef int write_by_class(Writer* w, Op* op, PyObject* borrowed) except -1:
    value = <object>borrowed
    if op != &ANY.op and (<Encoding>w.coder).check:
        return write_checked(w, op, value)
    cdef KnownClass known = <KnownClass>known_class(type_of(borrowed))
    if likely(known.handling == H_STRUCT and not is_ordered(w)):
        return write_struct(w, shape_of_known(known, (<Encoding>w.coder).check), borrowed)
    return write_uncommon(w, known.handling, value)


cdef int write_uncommon(Writer* w, int handling, value) except -1:
    cdef Encoding coder = <Encoding>w.coder
    cdef uint8_t* after
    cdef int conversions = 0
    while handling == H_HOOK and coder.enc_hook is not None and value is not missing:
        conversions += 1
        value = coder.enc_hook(value)
        if conversions == w.walk.bounds.max_depth:
            fail(&w.walk, faults.too_deep_to_encode(coder.limits), 0)
        handling = (<KnownClass>known_class(type_of(<PyObject*>value))).handling
    if handling == H_SCALAR or handling == H_ENUM:
        reserve(w, PLAIN_ROOM)
        after = store_plain(w.at, ANY.op.takes, <PyObject*>value)
        if after != NULL:
            w.at = after
            return 0
        if PyLong_Check(value):
            return write_int(w, &INT.op, <PyObject*>value)
        if PyUnicode_Check(<PyObject*>value):
            return write_str(w, value)
        if type(value) is bytes:
            return write_binary(w, value, False, 0)
    elif handling == H_LIST or handling == H_TUPLE or (handling == H_NAMED_TUPLE and not coder.check):
        return write_sequence(w, &ANY.op, <PyObject*>value)
    elif handling == H_DICT:
        return write_dict(w, &ANY.op, <PyObject*>value)
    elif handling == H_EXT:
        data = value.data
        if type(data) is bytes or is_contiguous_view(data):
            return write_binary(w, data, True, value.code)
    elif handling == H_BUFFER and (type(value) is bytearray or is_contiguous_view(value)):
        return write_binary(w, value, False, 0)
    return write_stand_in(w, value)


cdef int write_stand_in(Writer* w, value) except -1:
    cdef PyObject* coder = w.coder
    cdef Compiled member
    options, limits = (<Encoding>coder).options, (<Encoding>coder).limits
    node, plain = ask(&w.walk, 0, stand_ins.stand_in, (value, options, limits))
    member = compiled(node)
    if member.classes and isinstance(plain, (tuple, dict)):
        return write_value(w, &member.op, <PyObject*>plain)
    if member.op.has_wire_class:
        w.coder = NULL  # its own rules hold inside it
    write_plain_form(w, node, plain)
    w.coder = coder
    return 0


cdef int write_checked(Writer* w, Op* op, value) except -1:
    """Write a value that is not plainly of its type, and make sure that the peer can read it."""
    cdef PyObject* shape = NULL if is_ordered(w) else shape_in(op, type_of(<PyObject*>value))
    if shape != NULL:
        return write_struct(w, <Shape>shape, <PyObject*>value)
    cdef Py_ssize_t start = w.at - w.start
    write_value(w, &ANY.op, <PyObject*>value)
    cdef Py_ssize_t size = w.at - w.start - start
    cdef Op* member = op.by_format[first_bytes[w.start[start]].format] if size else NULL
    if member != NULL and (<KnownClass>known_class(type_of(<PyObject*>value))).handling != H_RAW:
        if member.takes_whole_format or is_choice(member, value):
            return 0
    written = (<char*>w.start)[start : start + size]
    ask(&w.walk, 0, stand_ins.verify, (decode, <object>op.node, written, <object>w.walk.limits))
    return 0
