/* One shared int object for each token id, so that decoding a prompt allocates only its list.
 *
 * The objects lie in one array, like CPython's own small ints. So an id's address needs no lookup
 * and can be prefetched, and an object's address tells its id without a load. Pages are touched
 * only as ids turn up, 8 MB at most.
 *
 * This relies on two internals of CPython, and so is compiled only where internals.h allows:
 *   1. An int of one digit holds no pointer to itself and needs no allocator's header, so a copy of
 *      its bytes is an int too.
 *   2. An object with the reference count of a small int is never freed. (From Python 3.12 on,
 *      that count marks it as immortal.)
 * Elsewhere there is no table, and each id is an ordinary new int.
 */
#pragma once
#include "internals.h"

#if USES_INTERNALS
#ifdef __linux__
#include <sys/mman.h>
#endif

#define INT_TABLE_SIZE (1 << 18)
#define LARGEST_SMALL_INT 256
#define HUGE_PAGE ((uintptr_t)2 << 20)

static PyLongObject *int_table;
static PyObject *small_ints[LARGEST_SMALL_INT + 1];
/* How far CPython's small ints reach from the one for 0, if they lie in one array too, or else 0. */
static uint64_t small_span;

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
    small_span = (LARGEST_SMALL_INT + 1) * sizeof(PyLongObject);
    for (long value = 0; value <= LARGEST_SMALL_INT; value++) {
        if ((small_ints[value] = PyLong_FromLong(value)) == NULL) return -1;
        if ((uintptr_t)small_ints[value] - (uintptr_t)small_ints[0] != value * sizeof(PyLongObject)) {
            small_span = 0;
        }
    }
    return 0;
}

NEVER_INLINE PyObject *fill_int_table_entry(PyObject *entry) {
    /* CPython lays the object out, so that nothing here depends on how it does. */
    PyObject *model = PyLong_FromLong((long)((PyLongObject *)entry - int_table));
    if (model == NULL) return NULL;
    memcpy(entry, model, PyLong_Type.tp_basicsize + PyLong_Type.tp_itemsize);
    Py_DECREF(model);
    Py_SET_REFCNT(entry, Py_REFCNT(small_ints[0]));
    return Py_NewRef(entry);
}

/* Returns a new reference to the int. */
ALWAYS_INLINE PyObject *natural_object(uint64_t value) {
    if (value >= INT_TABLE_SIZE) return PyLong_FromLongLong((long long)value);
    /* No branch chooses between the two, since small ids come mixed in. */
    uintptr_t is_small = -(uintptr_t)(value <= LARGEST_SMALL_INT);
    uintptr_t small = (uintptr_t)small_ints[value & is_small];
    PyObject *entry = (PyObject *)((small & is_small) | ((uintptr_t)&int_table[value] & ~is_small));
    return Py_TYPE(entry) == NULL ? fill_int_table_entry(entry) : Py_NewRef(entry);
}

static inline void prefetch_int(uint64_t value) { prefetch_to_l2(&int_table[value % INT_TABLE_SIZE]); }

/* For any object: its value if its address says that it is a shared int, else -1. No branch. */
ALWAYS_INLINE int64_t shared_value(PyObject *object) {
    uint64_t in_small = (uintptr_t)object - (uintptr_t)small_ints[0];
    uint64_t in_table = (uintptr_t)object - (uintptr_t)int_table;
    uint64_t is_small = -(uint64_t)(in_small < small_span);
    uint64_t value = ((in_small & is_small) | (in_table & ~is_small)) / sizeof(PyLongObject);
    return (int64_t)(value | -(uint64_t)(value >= INT_TABLE_SIZE));
}

#else
static int start_int_table(void) { return 0; }
static inline PyObject *natural_object(uint64_t value) { return PyLong_FromLongLong((long long)value); }
static inline void prefetch_int(uint64_t value) {}
static inline int64_t shared_value(PyObject *object) { return -1; }
#endif

/* For any object: its value if it is an exact int from 0 to 2**30 - 1, else something negative. */
ALWAYS_INLINE int64_t natural_of(PyObject *object) {
#if USES_INTERNALS
    uintptr_t place = ((uintptr_t)object - (uintptr_t)int_table) / sizeof(PyLongObject);
    if (place < INT_TABLE_SIZE) return (int64_t)place;
#endif
    return Py_IS_TYPE(object, &PyLong_Type) ? small_natural(object) : -1;
}
