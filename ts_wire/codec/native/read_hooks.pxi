# Values that Python code finishes: a program's hooks, or a node's `refine`.

cdef class Decoding:
    """A DecodeOptions, with its limits and the type to read."""
    cdef object options, limits, dec_hook, ext_hook
    cdef Compiled root
    cdef bint only_checks

    def __cinit__(self, options, limits, node):
        self.options, self.limits, self.root = options, limits, compiled(node)
        self.dec_hook, self.ext_hook = options.dec_hook, options.ext_hook
        self.only_checks = options.only_checks


cdef object view_since(Reader* r, const uint8_t* at):
    """Return the input from `at` to where the reader is."""
    source = <object>r.walk.source
    leave_c(r)
    whole = PyMemoryView_FromObject(source)
    if likely(is_flat_view(whole, r.end - r.start)):
        return narrowed_view(whole, at - r.start, r.at - r.start)
    return byte_view(source)[at - r.start : r.at - r.start]


cdef PyObject* read_refined(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    value = adopt(read_value(r, op.item))
    return owned(ask(&r.walk, at - r.start, (<Compiled>op.owner).refine, (value, view_since(r, at))))


cdef PyObject* read_ext(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cdef const uint8_t* body = skip_scalar(r, 1)
    cdef int code = <int8_t>body[-1]
    leave_c(r)
    if r.coder == NULL:
        return owned(Ext(code, (<const char*>body)[: r.at - body]))
    cdef Decoding coder = <Decoding>r.coder
    if coder.ext_hook is not None and code != -1:
        return owned(coder.ext_hook(code, view_since(r, body)))
    from ts_wire.codec.msgspec_bridge import read_ext as read_in_python
    arguments = (coder.options, code, view_since(r, body), view_since(r, at))
    return owned(ask(&r.walk, at - r.start, read_in_python, arguments))


cdef PyObject* read_custom(Reader* r, Op* op) except NULL:
    cdef const uint8_t* at = r.at
    cdef Compiled custom = <Compiled>op.owner
    value = adopt(read_value(r, op.item))
    leave_c(r)
    if r.coder == NULL or r.walk.only_checks:
        return owned(None if r.walk.only_checks else value)
    dec_hook = (<Decoding>r.coder).dec_hook
    if dec_hook is not None:
        try:
            value = dec_hook(custom.annotation, value)
        except Exception as error:
            refuse(&r.walk, at - r.start, faults.refusal, ("dec_hook", error, True), error)
    if not isinstance(value, custom.cls):
        fail(&r.walk, faults.not_converted(custom.node, value), at - r.start)
    return owned(value)
