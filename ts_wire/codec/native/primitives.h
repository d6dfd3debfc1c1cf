/* Byte-order, integer and string primitives, and all that depends on CPython's version. */
#pragma once
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

#ifdef Py_GIL_DISABLED
#error "The caches rely on the GIL; a free-threaded Python gets the reference back end."
#endif

#if defined(_MSC_VER)
#include <stdlib.h>
#define swap_bytes _byteswap_uint64
#define prefetch(address) ((void)(address))
#define ALWAYS_INLINE static __forceinline
#else
#define swap_bytes __builtin_bswap64
/* Without the empty asm, GCC drops a loop that only prefetches. */
#define prefetch(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#endif

static inline uint64_t load64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return word;
}

static inline uint32_t load32(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, 4);
    return word;
}

static inline uint64_t load_big_endian(const uint8_t *at) {
    return PY_LITTLE_ENDIAN ? swap_bytes(load64(at)) : load64(at);
}

static inline void store_big_endian(uint8_t *at, uint64_t word) {
    word = PY_LITTLE_ENDIAN ? swap_bytes(word) : word;
    memcpy(at, &word, 8);
}

static inline uint64_t bits_of_double(double value) {
    uint64_t bits;
    memcpy(&bits, &value, 8);
    return bits;
}

static inline double double_of_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, 8);
    return value;
}

static inline double float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* Short strings are the common case, and a few overlapping moves beat a call to memcpy. */
ALWAYS_INLINE void copy_bytes(uint8_t *to, const uint8_t *from, Py_ssize_t size) {
    if (size > 64) {
        memcpy(to, from, size);
    } else if (size > 32) {
        memcpy(to, from, 32);
        memcpy(to + size - 32, from + size - 32, 32);
    } else if (size >= 16) {
        memcpy(to, from, 16);
        memcpy(to + size - 16, from + size - 16, 16);
    } else if (size >= 8) {
        memcpy(to, from, 8);
        memcpy(to + size - 8, from + size - 8, 8);
    } else if (size >= 4) {
        memcpy(to, from, 4);
        memcpy(to + size - 4, from + size - 4, 4);
    } else if (size > 0) {
        to[0] = from[0];
        to[size >> 1] = from[size >> 1];
        to[size - 1] = from[size - 1];
    }
}

/* The last bytes of a string, as one word that holds them all if there are 8 or fewer. */
ALWAYS_INLINE uint64_t last_word(const uint8_t *text, Py_ssize_t size) {
    if (size >= 8) return load64(text + size - 8);
    if (size >= 4) return (uint64_t)load32(text) << 32 | load32(text + size - 4);
    if (size == 0) return 0;
    return (uint64_t)text[0] << 24 | (uint64_t)text[size >> 1] << 16 | text[size - 1] << 8;
}

ALWAYS_INLINE int same_bytes(const uint8_t *a, const uint8_t *b, Py_ssize_t size) {
    for (Py_ssize_t at = 0; at < size - 8; at += 8) {
        if (load64(a + at) != load64(b + at)) return 0;
    }
    return last_word(a, size) == last_word(b, size);
}

/* Only the top bits of the result are well mixed. */
ALWAYS_INLINE uint64_t hash_bytes(const uint8_t *text, Py_ssize_t size) {
    const uint64_t multiplier = 0x9E3779B97F4A7C15ull;
    uint64_t hash = (uint64_t)size;
    for (Py_ssize_t at = 0; at < size - 8; at += 8) hash = (hash << 7 | hash >> 57) + load64(text + at);
    hash = (hash << 7 | hash >> 57) + last_word(text, size);
    return (hash ^ hash >> 32) * multiplier;
}

ALWAYS_INLINE int is_ascii(const uint8_t *text, Py_ssize_t size) {
    uint64_t all = last_word(text, size);
    if (size > 32) {
        for (Py_ssize_t at = 0; at < size - 32; at += 32) {
            all |= load64(text + at) | load64(text + at + 8) | load64(text + at + 16) | load64(text + at + 24);
        }
        all |= load64(text + size - 32) | load64(text + size - 24) | load64(text + size - 16);
    } else if (size > 16) {
        all |= load64(text) | load64(text + 8) | load64(text + size - 16);
    } else if (size > 8) {
        all |= load64(text);
    }
    return (all & 0x8080808080808080ull) == 0;
}

static inline const uint8_t *ascii_body(PyObject *text) {
    return (const uint8_t *)((PyASCIIObject *)text + 1);
}

/* For an exact str: its bytes if it is plain ASCII, else NULL. */
static inline const uint8_t *ascii_bytes(PyObject *text) {
    PyASCIIObject *header = (PyASCIIObject *)text;
    return header->state.compact && header->state.ascii ? ascii_body(text) : NULL;
}

static inline Py_ssize_t ascii_length(PyObject *text) { return ((PyASCIIObject *)text)->length; }

ALWAYS_INLINE PyObject *new_ascii(const uint8_t *text, Py_ssize_t size) {
    PyObject *result = PyUnicode_New(size, 127);
    if (result != NULL) copy_bytes((uint8_t *)((PyASCIIObject *)result + 1), text, size);
    return result;
}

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

static inline PyObject **slot_at(void *base, Py_ssize_t offset) {
    return (PyObject **)((char *)base + offset);
}

/* The offset of the slot that `descriptor` reads in instances of `cls`, or -1 if it is no slot. */
static inline Py_ssize_t slot_offset(PyObject *descriptor, PyObject *cls) {
    if (!Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) return -1;
    PyMemberDef *member = ((PyMemberDescrObject *)descriptor)->d_member;
    int fits = PyType_IsSubtype((PyTypeObject *)cls, PyDescr_TYPE(descriptor));
    return fits && member->type == T_OBJECT_EX && !(member->flags & READONLY) ? member->offset : -1;
}

static inline PyObject *allocate_instance(PyObject *cls) {
    return ((PyTypeObject *)cls)->tp_alloc((PyTypeObject *)cls, 0);
}

/* Before 3.12 an allocation can start a collection, which only wastes time on half-read rows. */
static inline int pause_collector(void) {
    return PY_VERSION_HEX < 0x030C0000 ? PyGC_Disable() : 0;
}

static inline PyObject **list_items(PyObject *list) { return ((PyListObject *)list)->ob_item; }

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

static inline PyObject **tuple_items(PyObject *tuple) { return ((PyTupleObject *)tuple)->ob_item; }

static inline PyObject *new_dict(Py_ssize_t size) {
#if PY_VERSION_HEX < 0x030F0000
    /* Private, and so used only in the versions that are known to have it. */
    if (size > 10) return _PyDict_NewPresized(size);
#endif
    return PyDict_New();
}

static inline unsigned int type_version(PyObject *cls) {
    return ((PyTypeObject *)cls)->tp_version_tag;
}

static inline void set_constructor(PyObject *cls, void *function) {
    ((PyTypeObject *)cls)->tp_vectorcall = (vectorcallfunc)function;
}

static inline PyObject *call_type(PyObject *cls, PyObject *arguments, PyObject *keywords) {
    return PyType_Type.tp_call(cls, arguments, keywords);
}

/* Lets instances be called through the function pointer at `offset`, and never be bound first. */
static inline void make_fast_method_type(PyObject *cls, Py_ssize_t offset) {
    PyTypeObject *type = (PyTypeObject *)cls;
    type->tp_vectorcall_offset = offset;
    type->tp_call = PyVectorcall_Call;
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
}

/* An empty list with room for `capacity` items. PyList_New would spend a calloc on clearing them. */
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
