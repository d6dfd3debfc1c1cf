/* Long lists of ints. They pass through the kernels a batch at a time, as int32 values.
 *
 * Neither function is inlined, so that its batch is not on the stack at each level of a deep value.
 */
#pragma once
#include "id_kernels.h"
#include "int_table.h"

enum { IDS_AT_ONCE = 256, LOOK_AHEAD = 48 };

/* Fills some leading items, and returns how many, or -1 with an error set. */
NEVER_INLINE Py_ssize_t load_id_list(
    const uint8_t **cursor, const uint8_t *end, PyObject **items, Py_ssize_t count
) {
    int32_t ids[IDS_AT_ONCE];
    Py_ssize_t done = 0, found;
    while ((found = id_kernels.load(cursor, end, ids, Py_MIN(count - done, IDS_AT_ONCE))) > 0) {
        /* The table is larger than the CPU's nearest caches, so all its loads start together. */
        for (Py_ssize_t index = 0; index < found; index++) prefetch_int(ids[index]);
        for (Py_ssize_t index = 0; index < found; index++) {
            if ((items[done++] = natural_object(ids[index])) == NULL) return -1;
        }
    }
    return done;
}

/* Takes the values of the leading items that are small naturals, and returns how many. */
ALWAYS_INLINE Py_ssize_t take_ids(PyObject **items, Py_ssize_t count, Py_ssize_t left, int32_t *ids) {
    Py_ssize_t index = 0;
    for (; index < count; index++) {
        /* In a long-lived process a list's ints lie scattered, where no CPU would guess them. */
        if (index + LOOK_AHEAD < left) prefetch(items[index + LOOK_AHEAD]);
        int64_t value = Py_IS_TYPE(items[index], &PyLong_Type) ? small_natural(items[index]) : -1;
        if (value < 0) break;
        ids[index] = (int32_t)value;
    }
    return index;
}

/* The same for a list that was decoded, whose ints are mostly shared and so need not be loaded. */
ALWAYS_INLINE Py_ssize_t take_shared_ids(PyObject **items, Py_ssize_t count, int32_t *ids) {
    uint16_t others[IDS_AT_ONCE];
    Py_ssize_t other_count = 0;
    /* Small ints come mixed in, so they are noted without a branch and loaded afterwards. */
    for (Py_ssize_t index = 0; index < count; index++) {
        ids[index] = (int32_t)int_table_place(items[index]);
        others[other_count] = (uint16_t)index;
        other_count += !is_shared_int(items[index]);
    }
    for (Py_ssize_t other = 0; other < other_count; other++) {
        int64_t value = natural_of(items[others[other]]);
        if (value < 0) return others[other];
        ids[others[other]] = (int32_t)value;
    }
    return count;
}

/* Writes the leading items that are small naturals, and returns how many. Needs a kernel's room. */
NEVER_INLINE Py_ssize_t store_id_list(uint8_t **cursor, PyObject **items, Py_ssize_t count) {
    int32_t ids[IDS_AT_ONCE];
    Py_ssize_t done = 0;
    while (done < count) {
        PyObject **batch = items + done;
        Py_ssize_t wanted = Py_MIN(count - done, IDS_AT_ONCE);
        int was_decoded = is_shared_int(batch[0]) || is_shared_int(batch[wanted / 3]) ||
                          is_shared_int(batch[wanted / 2]) || is_shared_int(batch[wanted - 1]);
        Py_ssize_t taken =
            was_decoded ? take_shared_ids(batch, wanted, ids) : take_ids(batch, wanted, count - done, ids);
        done += store_ids(cursor, (const uint8_t *)ids, taken);
        if (taken < wanted) break;
    }
    return done;
}
