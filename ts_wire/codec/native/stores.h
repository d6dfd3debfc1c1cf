/* Writers for the commonest values. They take and return the cursor, so that it stays in a
 * register, and they store whole words: the caller keeps SLACK bytes free beyond each value. */
#pragma once
#include "primitives.h"

#define SLACK 16
#define LONG_VALUE 256 /* from this size on, a value is checked against the payload's limit */
#define PLAIN_ROOM (LONG_VALUE + SLACK)

/* The scalars that a type takes as they are: bit n for plan.Kind n. */
enum { TAKES_NIL = 1, TAKES_BOOL = 2, TAKES_INT = 4, TAKES_FLOAT = 8, TAKES_STR = 16, TAKES_BYTES = 32 };

/* A value below 2**32 is written without a branch on its width, which no CPU could predict. */
static const uint64_t natural_forms[3][4] = {
    {0, 0xCCull << 56, 0xCDull << 56, 0xCEull << 56}, /* first byte */
    {1ull << 56, 1ull << 48, 1ull << 40, 1ull << 24}, /* what moves the value up behind it */
    {1, 2, 3, 5},                                     /* size */
};

/* The forms change at multiples of 128, the last time at 512 * 128. */
static uint8_t forms_by_step[513];

static void start_natural_forms(void) {
    for (int step = 0; step <= 512; step++) forms_by_step[step] = step < 2 ? step : 2 + (step == 512);
}

ALWAYS_INLINE uint64_t natural_form(uint64_t value) {
    uint64_t step = value >> 7;
    return forms_by_step[step < 512 ? step : 512];
}

ALWAYS_INLINE uint64_t natural_word(uint64_t value, uint64_t form) {
    return natural_forms[0][form] | value * natural_forms[1][form];
}

ALWAYS_INLINE uint8_t *store_natural(uint8_t *at, uint64_t value) {
    uint64_t form = natural_form(value), size = natural_forms[2][form];
    store_big_endian(at, natural_word(value, form));
    return at + size;
}

/* Writes four items if all are small exact ints, or returns NULL. Loading all four before storing
 * any lets the loads overlap, even on a CPU that will not run a load ahead of an earlier store. */
ALWAYS_INLINE uint8_t *store_four_naturals(uint8_t *at, PyObject **items) {
    uint64_t words[4], sizes[4];
    for (int index = 0; index < 4; index++) {
        if (!Py_IS_TYPE(items[index], &PyLong_Type)) return NULL;
        int64_t value = small_natural(items[index]);
        if (value < 0) return NULL;
        uint64_t form = natural_form(value);
        words[index] = natural_word(value, form);
        sizes[index] = natural_forms[2][form];
    }
    for (int index = 0; index < 4; index++) {
        store_big_endian(at, words[index]);
        at += sizes[index];
    }
    return at;
}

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

/* Writes a scalar that needs no more thought, or returns NULL. Needs PLAIN_ROOM. */
ALWAYS_INLINE uint8_t *store_plain(uint8_t *at, int takes, PyObject *value) {
    PyTypeObject *type = Py_TYPE(value);
    if (value == Py_None) {
        at[0] = 0xC0;
        return takes & TAKES_NIL ? at + 1 : NULL;
    }
    if (type == &PyUnicode_Type) {
        const uint8_t *text = ascii_bytes(value);
        if (!(takes & TAKES_STR) || text == NULL || ascii_length(value) >= LONG_VALUE) return NULL;
        return store_short_str(at, text, ascii_length(value));
    }
    if (type == &PyBool_Type) {
        at[0] = 0xC2 + (value == Py_True);
        return takes & TAKES_BOOL ? at + 1 : NULL;
    }
    if (type == &PyLong_Type) {
        int64_t natural = small_natural(value);
        return takes & TAKES_INT && natural >= 0 ? store_natural(at, natural) : NULL;
    }
    if (type == &PyFloat_Type && takes & TAKES_FLOAT) {
        return store_wide(at, 0xCB, bits_of_double(PyFloat_AS_DOUBLE(value)));
    }
    return NULL;
}
