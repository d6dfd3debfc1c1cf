/* One shared int object for each token id, so that decoding a prompt allocates only its list.
 *
 * The objects lie in one array, like CPython's own small ints: an id's address needs no lookup and
 * can be prefetched. Pages are touched only as ids turn up, 8 MB at most. The table holds a
 * reference to each object, so none is ever freed.
 */
#pragma once
#include "primitives.h"
#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef Py_TRACE_REFS
#define INT_TABLE_SIZE 257 /* this build keeps records for each object, so none can be copied */
#else
#define INT_TABLE_SIZE (1 << 18)
#endif
#define LARGEST_SMALL_INT 256

#define HUGE_PAGE ((uintptr_t)2 << 20)

static PyLongObject *int_table;
static PyObject *small_ints[LARGEST_SMALL_INT + 2];

static int start_int_table(void) {
    size_t size = INT_TABLE_SIZE * sizeof(PyLongObject);
    void *memory = calloc(1, size + HUGE_PAGE);
    if (memory == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    int_table = (PyLongObject *)(((uintptr_t)memory + HUGE_PAGE - 1) & ~(HUGE_PAGE - 1));
#ifdef MADV_HUGEPAGE
    /* Ids come in no order, so with small pages nearly each one would miss the TLB. */
    madvise(int_table, size, MADV_HUGEPAGE);
#endif
    for (long value = 0; value <= LARGEST_SMALL_INT; value++) {
        if ((small_ints[value] = PyLong_FromLong(value)) == NULL) return -1;
    }
    return 0;
}

/* Where the object for `value` is, or will be. Chooses without a branch: small ids come mixed in. */
static inline PyObject *int_table_entry(uint64_t value) {
    uintptr_t is_small = -(uintptr_t)(value <= LARGEST_SMALL_INT);
    uintptr_t small = (uintptr_t)small_ints[value & is_small];
    return (PyObject *)((small & is_small) | ((uintptr_t)&int_table[value] & ~is_small));
}

static inline void prefetch_int(uint64_t value) { prefetch(&int_table[value % INT_TABLE_SIZE]); }

static PyObject *fill_int_table_entry(PyObject *entry) {
    /* CPython lays the object out, so that nothing here depends on how it does. */
    PyObject *model = PyLong_FromLong((long)((PyLongObject *)entry - int_table));
    if (model == NULL) return NULL;
    memcpy(entry, model, PyLong_Type.tp_basicsize + PyLong_Type.tp_itemsize);
    Py_DECREF(model);
    /* As long-lived as the small ints: from Python 3.12 on, that count means immortal. */
    Py_SET_REFCNT(entry, Py_REFCNT(small_ints[0]));
    return Py_NewRef(entry);
}

/* Returns a new reference to an entry, making its object on first use. */
static inline PyObject *claim_int(PyObject *entry) {
    if (Py_TYPE(entry) == NULL) return fill_int_table_entry(entry);
    return Py_NewRef(entry);
}
