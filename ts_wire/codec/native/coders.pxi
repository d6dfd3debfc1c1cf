# The methods of msgpack.Encoder and msgpack.Decoder in C, in the manner of methods.pxi. An
# instance keeps its Encoding or Decoding in its `_native` slot, from its first call on.

cdef object encoder_class = None, decoder_class = None
cdef Py_ssize_t encoder_offset = NO_OFFSET, decoder_offset = NO_OFFSET


cdef inline Encoding encoding_of(PyObject* encoder):
    """Return None unless this is an Encoder."""
    if unlikely(<PyObject*>type_of(encoder) != <PyObject*>encoder_class):
        return None
    cdef PyObject* found = slot_at(encoder, encoder_offset)[0]
    if likely(found != NULL and <PyObject*>type_of(found) == <PyObject*>Encoding):
        return <Encoding>found
    self = <object>encoder
    coder = self._native = Encoding(self._options, self._limits)
    return coder


cdef inline Decoding decoding_of(PyObject* decoder):
    if unlikely(<PyObject*>type_of(decoder) != <PyObject*>decoder_class):
        return None
    cdef PyObject* found = slot_at(decoder, decoder_offset)[0]
    if likely(found != NULL and <PyObject*>type_of(found) == <PyObject*>Decoding):
        return <Decoding>found
    self = <object>decoder
    coder = self._native = Decoding(self._options, self._limits, self._node)
    return coder


cdef inline PyObject* write_for(Encoding coder, PyObject* value, PyObject* into, Py_ssize_t offset) except NULL:
    cdef Writer w
    w.wants_frames, w.frames, w.coder = False, NULL, <PyObject*>coder
    return write_payload(&w, ANY, value, <PyObject*>coder.limits, into, offset)


cdef PyObject* encoder_encode(PyObject* method, PyObject** arguments, size_t flags, PyObject* names) except NULL:
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags)
    cdef Encoding coder = encoding_of(arguments[0]) if likely(count == 2 and names == NULL) else None
    if unlikely(coder is None):
        return call_python("Encoder.encode", NULL, arguments, count, names)
    cdef PyObject* known = known_class(type_of(arguments[1]))
    cdef PyObject* shape = <PyObject*>(<KnownClass>known).shape
    cdef PyObject* payload = NULL
    if coder.check:
        shape = <PyObject*>(<KnownClass>known).checked_shape
    if shape != Py_None and (<Shape>shape).flat_head_size and coder.limits is default_limits:
        if not (<KnownClass>known).was_not_flat:
            payload = write_flat(<Shape>shape, arguments[1])
            (<KnownClass>known).was_not_flat = payload == NULL
    return payload if payload != NULL else write_for(coder, arguments[1], NULL, 0)


cdef PyObject* encoder_encode_into(PyObject* method, PyObject** arguments, size_t flags, PyObject* names) except NULL:
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags)
    cdef int64_t offset = natural_of(arguments[3]) if count == 4 else 0
    cdef bint is_usual = 3 <= count <= 4 and names == NULL and type_of(arguments[2]) == &PyByteArray_Type
    cdef Encoding coder = encoding_of(arguments[0]) if likely(is_usual and offset >= 0) else None
    if unlikely(coder is None):
        return call_python("Encoder.encode_into", NULL, arguments, count, names)
    release(write_for(coder, arguments[1], arguments[2], offset))
    return new_reference(Py_None)


cdef PyObject* decoder_decode(PyObject* method, PyObject** arguments, size_t flags, PyObject* names) except NULL:
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags)
    cdef Decoding coder = decoding_of(arguments[0]) if likely(count == 2 and names == NULL) else None
    if unlikely(coder is None):
        return call_python("Decoder.decode", NULL, arguments, count, names)
    return read_source(coder.root, arguments[1], Options(<PyObject*>coder.limits, False, <PyObject*>coder))


cdef InstanceMethod coder_method(function, void* in_c):
    cdef InstanceMethod descriptor = InstanceMethod()
    descriptor.__wrapped__ = python_methods[function.__qualname__] = function
    descriptor.function = in_c
    return descriptor


def coder_methods_for(encoder, decoder, encode, encode_into, decode):
    """Return C versions of these three Python methods, or themselves where slots cannot be found."""
    global encoder_class, decoder_class, encoder_offset, decoder_offset
    encoder_offset = slot_offset(encoder._native, encoder)
    decoder_offset = slot_offset(decoder._native, decoder)
    if min(encoder_offset, decoder_offset) < 0:
        encoder_class = decoder_class = None
        return encode, encode_into, decode
    encoder_class, decoder_class = encoder, decoder
    return (
        coder_method(encode, <void*>encoder_encode),
        coder_method(encode_into, <void*>encoder_encode_into),
        coder_method(decode, <void*>decoder_decode),
    )
