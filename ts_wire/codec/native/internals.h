/* All that the native core knows of CPython beyond its documented API, but for int_table.h.
 *
 * Each function has two bodies. The first relies on an internal. It is compiled only where the
 * tests have run on it: ordinary 64-bit builds of CPython 3.10 to 3.14 whose ints have 30-bit
 * digits. Any other build gets the second, which makes documented calls and is slower. Compiling
 * with -DTS_WIRE_NO_INTERNALS forces the second, which is how that one is tested.
 *
 * The internals are these:
 *   1. An int's digit is read straight from the object (small_natural).
 *   2. An ASCII str's bytes lie right behind its header (ascii_body, ascii_bytes, ascii_length).
 *   3. A list's item array is read from the object (list_items). A short list's is allocated here,
 *      uncleared, and handed to it (new_row).
 *   4. A dict is made at its final size by the private _PyDict_NewPresized (new_dict).
 *   5. A slot's descriptor says at which offset instances keep it, and fields are then read and
 *      written there (slot_offset). Otherwise they go through getattr and __init__.
 *   6. A class's tp_vectorcall is set to a constructor in C, and its tp_version_tag shows when a
 *      program has changed the class since (set_constructor, type_version).
 *   7. One of our types gets the flags of a built-in method after it was made, so that calling it
 *      makes no bound method (make_fast_method_type).
 *   8. A small set's items are read from its table, in the order of its iterator (small_set_items).
 *   9. Several references to None are counted at once, and from 3.12 on not at all (retain_none).
 *  10. A new memoryview is cut down in place, where slicing would make a second (narrowed_view).
 *
 * The code that Cython generates around ours has version checks of its own.
 */
#pragma once
#include <Python.h>
#include <structmember.h>

#include "primitives.h"

#ifdef Py_GIL_DISABLED
#error "The caches rely on the GIL; a free-threaded Python gets the reference back end."
#endif
#if defined(PYPY_VERSION) || defined(GRAALVM_PYTHON)
#error "Only CPython has the native core; other Pythons get the reference back end."
#endif

#if PY_VERSION_HEX >= 0x030A0000 && PY_VERSION_HEX < 0x030F0000 && PyLong_SHIFT == 30 && \
    SIZEOF_VOID_P == 8 && !defined(Py_DEBUG) && !defined(Py_REF_DEBUG) && \
    !defined(Py_TRACE_REFS) && !defined(TS_WIRE_NO_INTERNALS)
#define USES_INTERNALS 1
#else
#define USES_INTERNALS 0
#endif

#define SMALL_SET 32

#if USES_INTERNALS

/* For an exact int: its value if it is from 0 to 2**30 - 1, else something negative. */
static inline int64_t small_natural(PyObject *number) {
#if PY_VERSION_HEX >= 0x030C0000
    PyLongObject *value = (PyLongObject *)number;
    return PyUnstable_Long_IsCompact(value) ? PyUnstable_Long_CompactValue(value) : -1;
#else
    Py_ssize_t digits = Py_SIZE(number);
    if (digits == 1) return ((PyLongObject *)number)->ob_digit[0];
    return digits == 0 ? 0 : -1;
#endif
}

/* For a str that new_ascii made. */
static inline uint8_t *ascii_body(PyObject *text) { return (uint8_t *)((PyASCIIObject *)text + 1); }

/* For an exact str: its bytes if it is plain ASCII, else NULL. */
static inline const uint8_t *ascii_bytes(PyObject *text) {
    PyASCIIObject *header = (PyASCIIObject *)text;
    return header->state.compact && header->state.ascii ? ascii_body(text) : NULL;
}

static inline Py_ssize_t ascii_length(PyObject *text) { return ((PyASCIIObject *)text)->length; }

/* For an exact list. */
static inline PyObject **list_items(PyObject *list) { return ((PyListObject *)list)->ob_item; }

/* A list with room for `capacity` items. The caller fills it, and then calls close_row. */
static inline PyObject *new_row(Py_ssize_t capacity) {
    PyListObject *row = (PyListObject *)PyList_New(0);
    if (row != NULL && capacity > 0) {
        row->ob_item = (PyObject **)PyMem_Malloc(capacity * sizeof(PyObject *));
        if (row->ob_item == NULL) {
            Py_DECREF(row);
            return PyErr_NoMemory();
        }
        row->allocated = capacity;
    }
    return (PyObject *)row;
}

static inline void close_row(PyObject *row, Py_ssize_t filled) { Py_SET_SIZE(row, filled); }

static inline PyObject *new_dict(Py_ssize_t size) {
    return size > 10 ? _PyDict_NewPresized(size) : PyDict_New();
}

/* Borrows an exact set's items and returns their count, or -1 if its table is over SMALL_SET. */
static inline Py_ssize_t small_set_items(PyObject *object, PyObject **items) {
    PySetObject *set = (PySetObject *)object;
    Py_ssize_t count = 0;
    if (set->mask >= SMALL_SET) return -1;
    for (setentry *entry = set->table; entry <= set->table + set->mask; entry++) {
        items[count] = entry->key;
        count += (entry->key != NULL) & (entry->hash != -1); /* a deleted item's hash is -1 */
    }
    return count;
}

/* Before 3.12 each reference to None is counted, and a chain of increments is slow. */
static inline void retain_none(Py_ssize_t count) {
    if (PY_VERSION_HEX < 0x030C0000) Py_SET_REFCNT(Py_None, Py_REFCNT(Py_None) + count);
}

/* Returns part of a flat memoryview of bytes that nothing else refers to yet, in its place. */
static inline PyObject *narrowed_view(PyObject *view, Py_ssize_t start, Py_ssize_t stop) {
    Py_buffer *bytes = PyMemoryView_GET_BUFFER(view);
    bytes->buf = (char *)bytes->buf + start;
    bytes->len = bytes->shape[0] = stop - start;
    return Py_NewRef(view);
}

/* The offset of the slot that `descriptor` reads in instances of `cls`, or -1 if it is no slot. */
static inline Py_ssize_t slot_offset(PyObject *descriptor, PyObject *cls) {
    if (!Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) return -1;
    PyMemberDef *member = ((PyMemberDescrObject *)descriptor)->d_member;
    int fits = PyType_IsSubtype((PyTypeObject *)cls, PyDescr_TYPE(descriptor));
    return fits && member->type == T_OBJECT_EX && !(member->flags & READONLY) ? member->offset : -1;
}

/* 0 if the class has no version. */
static inline unsigned int type_version(PyObject *cls) {
    return ((PyTypeObject *)cls)->tp_version_tag;
}

static inline void set_constructor(PyObject *cls, void *function) {
    ((PyTypeObject *)cls)->tp_vectorcall = (vectorcallfunc)function;
}

/* Lets instances be called through the function pointer at `offset`, and never be bound first. */
static inline void make_fast_method_type(PyObject *cls, Py_ssize_t offset) {
    PyTypeObject *type = (PyTypeObject *)cls;
    type->tp_vectorcall_offset = offset;
    type->tp_call = PyVectorcall_Call;
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
}

#else

static inline int64_t small_natural(PyObject *number) {
    int overflow;
    long value = PyLong_AsLongAndOverflow(number, &overflow);
    return value < 1 << 30 ? value : -1;
}

static inline uint8_t *ascii_body(PyObject *text) { return PyUnicode_1BYTE_DATA(text); }

static inline const uint8_t *ascii_bytes(PyObject *text) {
    /* Before 3.12 a str may not have its final form until it is asked for its length. */
    if (PyUnicode_GetLength(text) < 0) {
        PyErr_Clear();
        return NULL;
    }
    return PyUnicode_MAX_CHAR_VALUE(text) < 128 ? ascii_body(text) : NULL;
}

static inline Py_ssize_t ascii_length(PyObject *text) { return PyUnicode_GET_LENGTH(text); }
static inline PyObject **list_items(PyObject *list) { return PySequence_Fast_ITEMS(list); }
static inline PyObject *new_row(Py_ssize_t capacity) { return PyList_New(capacity); }
static inline void close_row(PyObject *row, Py_ssize_t filled) {}
static inline PyObject *new_dict(Py_ssize_t size) { return PyDict_New(); }
static inline Py_ssize_t small_set_items(PyObject *set, PyObject **items) { return -1; }
static inline void retain_none(Py_ssize_t count) { while (count--) Py_INCREF(Py_None); }
static inline PyObject *narrowed_view(PyObject *view, Py_ssize_t start, Py_ssize_t stop) {
    return PySequence_GetSlice(view, start, stop);
}
static inline Py_ssize_t slot_offset(PyObject *descriptor, PyObject *cls) { return -1; }
static inline unsigned int type_version(PyObject *cls) { return 0; }
static inline void set_constructor(PyObject *cls, void *function) {}
static inline void make_fast_method_type(PyObject *cls, Py_ssize_t offset) {}

#endif
