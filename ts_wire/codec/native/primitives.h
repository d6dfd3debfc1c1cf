/* Byte-order, integer and string primitives, and all that depends on CPython's version. */
#pragma once
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

#if defined(_MSC_VER)
#include <stdlib.h>
#define swap_bytes _byteswap_uint64
#else
#define swap_bytes __builtin_bswap64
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
static inline void copy_bytes(uint8_t *to, const uint8_t *from, Py_ssize_t size) {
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

static inline int same_bytes(const uint8_t *a, const uint8_t *b, Py_ssize_t size) {
    uint64_t difference = 0;
    if (size >= 8) {
        for (Py_ssize_t at = 0; at < size - 8; at += 8) {
            if (load64(a + at) != load64(b + at)) return 0;
        }
        return load64(a + size - 8) == load64(b + size - 8);
    }
    for (Py_ssize_t at = 0; at < size; at++) difference |= a[at] ^ b[at];
    return difference == 0;
}

/* Hashes every byte, and leaves their union in *seen: its top bits tell whether all are ASCII. */
static inline uint64_t hash_bytes(const uint8_t *text, Py_ssize_t size, uint64_t *seen) {
    const uint64_t multiplier = 0x9E3779B97F4A7C15ull;
    uint64_t hash = (uint64_t)size, all = 0, last = 0;
    if (size >= 8) {
        for (Py_ssize_t at = 0; at < size - 8; at += 8) {
            all |= load64(text + at);
            hash = (hash ^ load64(text + at)) * multiplier;
            hash ^= hash >> 32;
        }
        last = load64(text + size - 8);
    } else if (size >= 4) {
        last = (uint64_t)load32(text) << 32 | load32(text + size - 4);
    } else if (size > 0) {
        last = (uint64_t)text[0] << 24 | (uint64_t)text[size >> 1] << 16 | text[size - 1] << 8;
    }
    *seen = all | last;
    return (hash ^ last) * multiplier;
}

static inline int all_ascii(uint64_t seen) { return (seen & 0x8080808080808080ull) == 0; }

/* For an exact str: its bytes if it is plain ASCII, else NULL. */
static inline const uint8_t *ascii_bytes(PyObject *text) {
    PyASCIIObject *header = (PyASCIIObject *)text;
    return header->state.compact && header->state.ascii ? (const uint8_t *)(header + 1) : NULL;
}

static inline Py_ssize_t ascii_length(PyObject *text) { return ((PyASCIIObject *)text)->length; }

static inline PyObject *new_ascii(const uint8_t *text, Py_ssize_t size) {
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

/* Writes a value below 2**32 without branching on its width. Needs 8 bytes of room. */
static inline uint8_t *store_natural(uint8_t *at, uint64_t value) {
    static const uint64_t prefix[4] = {0, 0xCCull << 56, 0xCDull << 56, 0xCEull << 56};
    static const uint64_t scale[4] = {1ull << 56, 1ull << 48, 1ull << 40, 1ull << 24};
    static const uint64_t size[4] = {1, 2, 3, 5};
    uint64_t width = (uint64_t)(value > 0x7F) + (value > 0xFF) + (value > 0xFFFF);
    store_big_endian(at, prefix[width] | value * scale[width]);
    return at + size[width];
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

static inline void resume_collector(int was_enabled) {
    if (was_enabled) PyGC_Enable();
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
