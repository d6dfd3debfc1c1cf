/* Small steps on Python objects, all through the documented API or internals.h. */
#pragma once
#include "internals.h"

ALWAYS_INLINE PyObject *new_ascii(const uint8_t *text, Py_ssize_t size) {
    PyObject *result = PyUnicode_New(size, 127);
    if (result != NULL) copy_bytes(ascii_body(result), text, size);
    return result;
}

static inline PyObject **slot_at(void *base, Py_ssize_t offset) {
    return (PyObject **)((char *)base + offset);
}

static inline PyObject *allocate_instance(PyObject *cls) {
    return ((PyTypeObject *)cls)->tp_alloc((PyTypeObject *)cls, 0);
}

/* An instance with empty slots, which the collector does not see. */
ALWAYS_INLINE PyObject *allocate_hidden(PyObject *cls) {
    PyTypeObject *type = (PyTypeObject *)cls;
    PyObject *instance;
    if (PyType_IS_GC(type) && type->tp_alloc == PyType_GenericAlloc && !type->tp_itemsize &&
        !type->tp_dictoffset) {
        instance = PyObject_GC_New(PyObject, type);
        if (instance != NULL) memset(instance + 1, 0, type->tp_basicsize - sizeof(PyObject));
        return instance;
    }
    instance = type->tp_alloc(type, 0);
    if (instance != NULL && PyType_IS_GC(type)) PyObject_GC_UnTrack(instance);
    return instance;
}

/* msgspec keeps a Struct from the collector for as long as this holds for none of its values. */
ALWAYS_INLINE int may_be_in_cycle(PyObject *value) {
    return PyType_IS_GC(Py_TYPE(value)) && (!PyTuple_CheckExact(value) || PyObject_GC_IsTracked(value));
}

static inline int is_contiguous_view(PyObject *data) {
    return PyMemoryView_Check(data) && PyBuffer_IsContiguous(PyMemoryView_GET_BUFFER(data), 'C');
}

/* For a memoryview: whether it is one row of `size` unsigned bytes. */
static inline int is_flat_view(PyObject *view, Py_ssize_t size) {
    Py_buffer *bytes = PyMemoryView_GET_BUFFER(view);
    return bytes->ndim == 1 && bytes->len == size && bytes->strides[0] == 1 && !bytes->suboffsets &&
           strcmp(bytes->format, "B") == 0;
}

static inline PyObject *call_type(PyObject *cls, PyObject *arguments, PyObject *keywords) {
    return PyType_Type.tp_call(cls, arguments, keywords);
}

/* Before 3.12 an allocation can start a collection, and with it any Python code. */
static inline int pause_collector(void) {
    return PY_VERSION_HEX < 0x030C0000 ? PyGC_Disable() : 0;
}

/* Fills `view` and returns true if `source` exports contiguous unsigned bytes. Never raises. */
static inline int get_plain_bytes(PyObject *source, Py_buffer *view) {
    if (PyObject_GetBuffer(source, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        PyErr_Clear();
        return 0;
    }
    if (view->format == NULL || strcmp(view->format, "B") == 0) return 1;
    PyBuffer_Release(view);
    return 0;
}
