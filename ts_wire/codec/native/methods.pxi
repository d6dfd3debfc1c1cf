# The codec's methods as C methods: a Python wrapper would cost more than a small message does.
# They take the common calls, and pass any other to the Python method of the same name.

cdef dict python_methods = {}


cdef inline PyObject* given_limits(PyObject** arguments, Py_ssize_t count, PyObject* names) noexcept:
    """Return the call's limits, or NULL if its arguments are not the usual ones."""
    if unlikely(count != 1):
        return NULL
    if likely(names == NULL):
        return <PyObject*>default_limits
    if size_of(names) == 1 and items_of(names)[0] == <PyObject*>"limits":
        if <PyObject*>type_of(arguments[count]) == <PyObject*>limits_type:
            return arguments[count]
    return NULL


cdef inline Options given_options(PyObject** arguments, Py_ssize_t count, PyObject* names) noexcept:
    """Like given_limits, for decoding: the limits are NULL if the arguments are not the usual ones."""
    cdef Options options = Options(<PyObject*>default_limits, False, NULL)
    cdef PyObject* name
    cdef PyObject* value
    cdef Py_ssize_t index
    if unlikely(count != 1):
        return Options(NULL, False, NULL)
    for index in range(0 if likely(names == NULL) else size_of(names)):
        name, value = items_of(names)[index], arguments[1 + index]
        if name == <PyObject*>"limits" and <PyObject*>type_of(value) == <PyObject*>limits_type:
            options.limits = value
        elif name == <PyObject*>"token_arrays" and type_of(value) == &PyBool_Type:
            options.token_arrays = value == Py_True
        else:
            return Options(NULL, False, NULL)
    return options


cdef PyObject* call_python(
    str name, PyObject* cls, PyObject** arguments, Py_ssize_t count, PyObject* names
) except NULL:
    values, options = call_arguments(arguments, count, names)
    if cls != NULL:
        values = (<object>cls, *values)
    return owned(python_methods[name](*values, **options))


cdef inline PyObject* write_message(Writer* w, PyObject* message, PyObject* limits) except NULL:
    cdef ClassEntry entry = entry_of(<PyObject*>type_of(message))
    cdef PyObject* payload
    w.frames = w.coder = NULL
    if entry.shape is not None and entry.shape.flat_head_size and limits == <PyObject*>default_limits:
        payload = write_flat(entry.shape, message)
        if likely(payload != NULL):
            return payload
    return write_payload(w, entry.root, message, limits)


cdef PyObject* encode_method(
    PyObject* method, PyObject** arguments, size_t flags, PyObject* names
) except NULL:
    cdef Writer w
    cdef PyObject* limits = given_limits(arguments, PyVectorcall_NARGS(flags), names)
    if unlikely(limits == NULL):
        return call_python("encode", NULL, arguments, PyVectorcall_NARGS(flags), names)
    w.wants_frames = False
    return write_message(&w, arguments[0], limits)


cdef PyObject* encode_frames_method(
    PyObject* method, PyObject** arguments, size_t flags, PyObject* names
) except NULL:
    cdef Writer w
    cdef PyObject* limits = given_limits(arguments, PyVectorcall_NARGS(flags), names)
    if unlikely(limits == NULL):
        return call_python("encode_frames", NULL, arguments, PyVectorcall_NARGS(flags), names)
    cdef PyObject* message = arguments[0]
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
    Compiled root, PyObject* source, const void* data, Py_ssize_t size, Options options
) except NULL:
    cdef PyObject* value = NULL
    if likely(options.limits == <PyObject*>default_limits):
        value = read_flat(&root.op, <const uint8_t*>data, size)
    return value if value != NULL else walk_payload(root, source, data, size, options)


cdef PyObject* walk_payload(
    Compiled root, PyObject* source, const void* data, Py_ssize_t size, Options options
) except NULL:
    cdef Reader r
    start_reader(&r, root, source, data, size, options)
    if unlikely(size > r.walk.bounds.max_bytes):
        fail(&r.walk, faults.too_large(<object>options.limits), 0)
    check_memory(&r)
    cdef PyObject* value
    try:
        value = read_value(&r, &root.op)
    except WireError as error:
        raise error.with_traceback(None)  # its path says more than a frame for each level would
    finally:
        leave_c(&r)
    if unlikely(r.at != r.end):
        raise payloads.trailing_bytes_error(root.node, adopt(value), input_of(&r), r.at - r.start, r.walk.as_msgspec)
    return value


cdef inline PyObject* read_source(Compiled root, PyObject* source, Options options) except NULL:
    if likely(type_of(source) == &PyBytes_Type):
        return read_payload(root, source, PyBytes_AS_STRING(source), size_of(source), options)
    return read_buffer(root, <object>source, options)


cdef PyObject* read_buffer(Compiled root, source, Options options) except NULL:
    cdef Py_buffer view
    if not get_plain_bytes(source, &view):
        return owned(payloads.decode_payload(
            sys.modules[__name__], root.node, source, None, <object>options.limits, options.token_arrays,
            None if options.coder == NULL else (<Decoding>options.coder).options,
        ))
    try:
        return read_payload(root, <PyObject*>source, view.buf, view.len, options)
    finally:
        PyBuffer_Release(&view)


cdef inline PyObject* read_message(PyObject* cls, PyObject* source, Options options) except NULL:
    cdef ClassEntry entry = entry_of(cls)
    return read_source(entry.root, source, options)


cdef PyObject* decode_method(
    PyObject* cls, PyObject** arguments, Py_ssize_t count, PyObject* names
) except NULL:
    cdef Options options = given_options(arguments, count, names)
    if unlikely(options.limits == NULL):
        return call_python("decode", cls, arguments, count, names)
    return read_message(cls, arguments[0], options)


cdef PyObject* decode_frames_method(
    PyObject* cls, PyObject** arguments, Py_ssize_t count, PyObject* names
) except NULL:
    cdef Options options = given_options(arguments, count, names)
    if options.limits == NULL or type_of(arguments[0]) != &PyList_Type or size_of(arguments[0]) != 1:
        return call_python("decode_frames", cls, arguments, count, names)
    payload = <object>items_of(arguments[0])[0]
    return read_message(cls, <PyObject*>payload, options)


cdef PyMethodDef decode_definition = PyMethodDef(
    b"decode", <PyCFunction>decode_method, METH_FASTCALL | METH_KEYWORDS, NULL
)
cdef PyMethodDef decode_frames_definition = PyMethodDef(
    b"decode_frames", <PyCFunction>decode_frames_method, METH_FASTCALL | METH_KEYWORDS, NULL
)
# The definitions point into these for good.
cdef dict docstrings = {}


cdef int bind_class_methods(ClassEntry entry) except -1:
    entry.decode = PyCFunction_NewEx(&decode_definition, <PyObject*>entry.cls, NULL)
    entry.decode_frames = PyCFunction_NewEx(&decode_frames_definition, <PyObject*>entry.cls, NULL)
    return 0


cdef class Descriptor:
    """Stands in for a Python method, and shows its name, signature and docstring."""
    cdef readonly object __wrapped__

    def __getattribute__(self, name):
        if name in ("__doc__", "__name__", "__qualname__", "__module__"):
            return getattr(self.__wrapped__, name)
        return PyObject_GenericGetAttr(self, name)


cdef class ClassMethod(Descriptor):
    cdef bint takes_frames

    def __get__(self, instance, owner):
        cdef PyObject* cls = <PyObject*>type_of(<PyObject*>instance) if owner is None else <PyObject*>owner
        cdef ClassEntry entry = entry_of(cls)
        return entry.decode_frames if self.takes_frames else entry.decode


cdef class InstanceMethod(Descriptor):
    cdef void* function

    def __cinit__(self):
        self.function = <void*>encode_method

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __call__(self, *values, **options):
        return self.__wrapped__(*values, **options)

    def __reduce__(self):
        return self.__wrapped__.__qualname__


cdef InstanceMethod sample_method = InstanceMethod()
make_fast_method_type(InstanceMethod, <char*>&sample_method.function - <char*><PyObject*>sample_method)


def methods_for(dict methods):
    """Return C versions of Wire's Python methods, by name."""
    cdef Descriptor descriptor
    cdef PyMethodDef* definition
    descriptors = {}
    for name, method in methods.items():
        function = python_methods[name] = getattr(method, "__func__", method)
        uses_frames = name.endswith("_frames")
        if isinstance(method, classmethod):
            descriptor = ClassMethod()
            (<ClassMethod>descriptor).takes_frames = uses_frames
            source = function.__code__.co_varnames[1]
            signature = f"{name}($cls, /, {source}, *, limits=..., token_arrays=False)"
            text = f"{signature}\n--\n\n{function.__doc__ or ''}"
            docstring = <bytes>docstrings.setdefault(name, text.encode())
            definition = &decode_frames_definition if uses_frames else &decode_definition
            definition.ml_doc = docstring
        else:
            descriptor = InstanceMethod()
            if uses_frames:
                (<InstanceMethod>descriptor).function = <void*>encode_frames_method
        descriptor.__wrapped__ = function
        descriptors[name] = descriptor
    return descriptors
