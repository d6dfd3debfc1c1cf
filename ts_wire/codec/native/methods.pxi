# Wire's four methods as C methods: a Python wrapper would cost more than a small message does.
# They take the common calls, and pass any other to the Python method of the same name.

cdef dict python_methods = {}
cdef object limits_type = Limits


cdef inline PyObject* given_limits(
    PyObject** arguments, Py_ssize_t count, PyObject* names, Py_ssize_t positional
) noexcept:
    """Return the call's limits, or NULL if its arguments are not the usual ones."""
    if unlikely(count != positional):
        return NULL
    if likely(names == NULL):
        return <PyObject*>default_limits
    if size_of(names) == 1 and items_of(names)[0] == <PyObject*>"limits":
        if <PyObject*>type_of(arguments[count]) == <PyObject*>limits_type:
            return arguments[count]
    return NULL


cdef PyObject* call_python(
    str name, PyObject* first, PyObject** arguments, Py_ssize_t count, PyObject* names
) except NULL:
    cdef Py_ssize_t index
    cdef tuple keywords = () if names == NULL else <tuple>names
    values = [<object>arguments[index] for index in range(count + len(keywords))]
    options = dict(zip(keywords, values[count:]))
    return owned(python_methods[name](<object>first, *values[:count], **options))


cdef inline PyObject* write_message(Writer* w, PyObject* message, PyObject* limits) except NULL:
    cdef ClassEntry entry = entry_of(<PyObject*>type_of(message))
    w.frames = NULL
    if unlikely(entry.shape is None or <PyObject*>entry.cls != <PyObject*>type_of(message)):
        return write_payload(w, entry.root, None, message, limits)
    return write_payload(w, entry.root, entry.shape, message, limits)


cdef PyObject* encode_method(
    PyObject* message, PyObject** arguments, Py_ssize_t count, PyObject* names
) except NULL:
    cdef Writer w
    cdef PyObject* limits = given_limits(arguments, count, names, 0)
    if unlikely(limits == NULL):
        return call_python("encode", message, arguments, count, names)
    w.wants_frames = False
    return write_message(&w, message, limits)


cdef PyObject* encode_frames_method(
    PyObject* message, PyObject** arguments, Py_ssize_t count, PyObject* names
) except NULL:
    cdef Writer w
    cdef PyObject* limits = given_limits(arguments, count, names, 0)
    if unlikely(limits == NULL):
        return call_python("encode_frames", message, arguments, count, names)
    w.wants_frames, w.frames = True, NULL
    try:
        payload = adopt(write_message(&w, message, limits))
        if likely(w.frames == NULL):
            return owned([payload])
        value = <object>message
        return owned(payloads.finish_frames(
            sys.modules[__name__], value.__wire__.node, value, <object>limits, <object>w.frames, payload
        ))
    finally:
        release_if_set(w.frames)


cdef inline PyObject* read_payload(
    PyObject* cls, PyObject* source, const void* data, Py_ssize_t size, PyObject* limits
) except NULL:
    cdef ClassEntry entry = entry_of(cls)
    cdef Op* op = &entry.root.op
    cdef Reader r
    start_reader(&r, entry.root, source, data, size, limits)
    if unlikely(size > r.walk.bounds.max_bytes):
        fail(&r.walk, faults.too_large(<object>limits), 0)
    if unlikely(op.by_format[next_format(&r)] == NULL):
        unexpected(&r, op, r.at)
    cdef PyObject* value = read_struct(&r, op)
    if unlikely(r.at != r.end):
        raise payloads.trailing_bytes_error(entry.root.node, adopt(value), input_of(&r), r.at - r.start)
    return value


cdef inline PyObject* read_message(PyObject* cls, PyObject* source, PyObject* limits) except NULL:
    if likely(type_of(source) == &PyBytes_Type):
        return read_payload(cls, source, PyBytes_AS_STRING(source), size_of(source), limits)
    return read_buffer(<object>cls, <object>source, limits)


cdef PyObject* read_buffer(cls, source, PyObject* limits) except NULL:
    cdef Py_buffer view
    if not get_plain_bytes(source, &view):
        return owned(python_methods["decode"](cls, source, limits=<object>limits))
    try:
        return read_payload(<PyObject*>cls, <PyObject*>source, view.buf, view.len, limits)
    finally:
        PyBuffer_Release(&view)


cdef PyObject* decode_method(
    PyObject* cls, PyObject** arguments, Py_ssize_t count, PyObject* names
) except NULL:
    cdef PyObject* limits = given_limits(arguments, count, names, 1)
    if unlikely(limits == NULL):
        return call_python("decode", cls, arguments, count, names)
    return read_message(cls, arguments[0], limits)


cdef PyObject* decode_frames_method(
    PyObject* cls, PyObject** arguments, Py_ssize_t count, PyObject* names
) except NULL:
    cdef PyObject* limits = given_limits(arguments, count, names, 1)
    if limits == NULL or type_of(arguments[0]) != &PyList_Type or size_of(arguments[0]) != 1:
        return call_python("decode_frames", cls, arguments, count, names)
    payload = <object>list_items(arguments[0])[0]
    return read_message(cls, <PyObject*>payload, limits)


cdef PyMethodDef definitions[4]
definitions[0] = PyMethodDef(b"encode", <PyCFunction>encode_method, 0, NULL)
definitions[1] = PyMethodDef(b"encode_frames", <PyCFunction>encode_frames_method, 0, NULL)
definitions[2] = PyMethodDef(b"decode", <PyCFunction>decode_method, METH_CLASS, NULL)
definitions[3] = PyMethodDef(b"decode_frames", <PyCFunction>decode_frames_method, METH_CLASS, NULL)
# The definitions point into these for good.
cdef dict docstrings = {}


def methods_for(type base, dict methods):
    """Return C versions of `methods`, the Python methods of `base`, by name."""
    cdef PyMethodDef* definition
    cdef int index
    descriptors = {}
    for index in range(4):
        definition = &definitions[index]
        name = definition.ml_name.decode()
        function = python_methods[name] = getattr(methods[name], "__func__", methods[name])
        receiver, *rest = function.__code__.co_varnames[: function.__code__.co_argcount]
        parameters = ", ".join([f"${receiver}", "/", *rest, "*", "limits=..."])
        text = f"{name}({parameters})\n--\n\n{function.__doc__ or ''}"
        docstring = <bytes>docstrings.setdefault(name, text.encode())
        definition.ml_doc = docstring
        definition.ml_flags |= METH_FASTCALL | METH_KEYWORDS
        if definition.ml_flags & METH_CLASS:
            descriptors[name] = PyDescr_NewClassMethod(<PyTypeObject*>base, definition)
        else:
            descriptors[name] = PyDescr_NewMethod(<PyTypeObject*>base, definition)
    return descriptors
