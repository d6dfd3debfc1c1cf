/* Writers for the commonest values. They take and return the cursor, so that it stays in a
 * register. */
#pragma once
#include "int_table.h"
#include "naturals.h"

#define LONG_VALUE 256 /* from this size on, a value is checked against the payload's limit */
#define PLAIN_ROOM (LONG_VALUE + SLACK)

/* The scalars that a type takes as they are: bit n for plan.Kind n. */
enum { TAKES_NIL = 1, TAKES_BOOL = 2, TAKES_INT = 4, TAKES_FLOAT = 8, TAKES_STR = 16, TAKES_BYTES = 32 };
/* And the lists that a struct's own loop reads and writes. */
enum { TAKES_EMPTY_LIST = 64, TAKES_INT_LIST = 128 };

ALWAYS_INLINE uint8_t *store_wide(uint8_t *at, uint8_t first, uint64_t value) {
    at[0] = first;
    store_big_endian(at + 1, value);
    return at + 9;
}

ALWAYS_INLINE uint8_t *store_short_str(uint8_t *at, const uint8_t *text, Py_ssize_t size) {
    Py_ssize_t is_str8 = size > 31;
    at[0] = is_str8 ? 0xD9 : 0xA0 | (uint8_t)size;
    at[1] = (uint8_t)size;
    at += 1 + is_str8;
    copy_bytes(at, text, size);
    return at + size;
}

/* Writes an exact str if it is short and ASCII, or returns NULL. Needs PLAIN_ROOM. */
ALWAYS_INLINE uint8_t *store_ascii(uint8_t *at, PyObject *value) {
    const uint8_t *text = ascii_bytes(value);
    if (text == NULL || ascii_length(value) >= LONG_VALUE) return NULL;
    return store_short_str(at, text, ascii_length(value));
}

/* Writes an exact int if it is from -32 to 2**32 - 1, or returns NULL. */
NEVER_INLINE uint8_t *store_other_int(uint8_t *at, PyObject *number) {
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow || value < -32 || value > UINT32_MAX) return NULL;
    at[0] = (uint8_t)value;
    return value < 0 ? at + 1 : store_natural(at, (uint64_t)value);
}

/* Writes a scalar that needs no more thought, or returns NULL. Needs PLAIN_ROOM. */
ALWAYS_INLINE uint8_t *store_plain(uint8_t *at, int takes, PyObject *value) {
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyUnicode_Type) return takes & TAKES_STR ? store_ascii(at, value) : NULL;
    int is_bool = type == &PyBool_Type, is_nil = value == Py_None;
    /* One branch for nil, false and true, since which of them comes is hard to predict. */
    if (is_bool | is_nil) {
        at[0] = 0xC0 + 2 * is_bool + (value == Py_True);
        return takes & (TAKES_NIL << is_bool) ? at + 1 : NULL;
    }
    if (type == &PyLong_Type) {
        int64_t natural = small_natural(value);
        if (!(takes & TAKES_INT)) return NULL;
        return natural >= 0 ? store_natural(at, natural) : store_other_int(at, value);
    }
    if (type == &PyFloat_Type && takes & TAKES_FLOAT) {
        return store_wide(at, 0xCB, bits_of_double(PyFloat_AS_DOUBLE(value)));
    }
    return NULL;
}

/* Writes an exact list of one item or none, or returns NULL. Such rows come mixed, as some requests
 * want log probabilities and others do not. So an empty one's item is `stand_in`, which is stored
 * and then left out, and no branch depends on the size. */
ALWAYS_INLINE uint8_t *store_tiny_row(uint8_t *at, PyObject *row, PyObject **stand_in, int of_ints) {
    uintptr_t has_item = -(uintptr_t)Py_SIZE(row);
    PyObject *item = *(PyObject **)(((uintptr_t)list_items(row) & has_item) | ((uintptr_t)stand_in & ~has_item));
    uint8_t *after;
    at[0] = 0x90 | (uint8_t)Py_SIZE(row);
    if (of_ints) {
        int64_t value = natural_of(item);
        if (value < 0) return NULL;
        after = store_natural(at + 1, value);
    } else {
        if (!Py_IS_TYPE(item, &PyFloat_Type)) return NULL;
        after = store_wide(at + 1, 0xCB, bits_of_double(PyFloat_AS_DOUBLE(item)));
    }
    return at + 1 + ((uintptr_t)(after - at - 1) & has_item);
}
