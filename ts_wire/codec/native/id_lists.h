/* Long lists of ints. They pass through the kernels a batch at a time, as int32 values.
 *
 * Neither function is inlined, so that its batch is not on the stack at each level of a deep value.
 */
#pragma once
#include "id_kernels.h"
#include "int_table.h"

enum { IDS_AT_ONCE = 256, LOOK_AHEAD = 24, IDS_READ_AT_ONCE = 1024, TABLE_LOOK_AHEAD = 64 };

/* Fills some leading items, and returns how many, or -1 with an error set. */
NEVER_INLINE Py_ssize_t load_id_list(
    const uint8_t **cursor, const uint8_t *end, PyObject **items, Py_ssize_t count
) {
    int32_t ids[IDS_READ_AT_ONCE];
    Py_ssize_t done = 0, found;
    while ((found = id_kernels.load(cursor, end, ids, Py_MIN(count - done, IDS_READ_AT_ONCE))) > 0) {
        /* The table is larger than the CPU's nearest caches, so its loads are started early. */
        for (Py_ssize_t index = 0; index < Py_MIN(found, TABLE_LOOK_AHEAD); index++) prefetch_int(ids[index]);
        for (Py_ssize_t index = 0; index < found; index++) {
            if (index + TABLE_LOOK_AHEAD < found) prefetch_int(ids[index + TABLE_LOOK_AHEAD]);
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

/* Takes each shared int's value from its address. Returns whether any item got -1 instead. */
ALWAYS_INLINE int take_places(PyObject **items, Py_ssize_t count, int32_t *ids) {
    int32_t all_bits = 0;
    for (Py_ssize_t index = 0; index < count; index++) {
        all_bits |= ids[index] = (int32_t)shared_value(items[index]);
    }
    return all_bits < 0;
}

#if USES_INTERNALS && defined(AVX2)
/* For eight addresses, in the order 0, 1, 4, 5, 2, 3, 6, 7: their places in an array of `count`
 * ints, and all ones for those that lie outside it. */
AVX2 ALWAYS_INLINE __m256i places_in(const void *array, int count, PyObject **items) {
    __m256i start = _mm256_set1_epi64x((int64_t)(uintptr_t)array);
    __m256 first = _mm256_castsi256_ps(_mm256_sub_epi64(_mm256_loadu_si256((__m256i *)items), start));
    __m256 second = _mm256_castsi256_ps(_mm256_sub_epi64(_mm256_loadu_si256((__m256i *)items + 1), start));
    __m256i high_halves = _mm256_castps_si256(_mm256_shuffle_ps(first, second, 0xDD));
    __m256i places = _mm256_srli_epi32(_mm256_castps_si256(_mm256_shuffle_ps(first, second, 0x88)), 5);
    _Static_assert(sizeof(PyLongObject) == 1 << 5, "a place is an offset shifted by 5 bits");
    __m256i is_near = _mm256_cmpeq_epi32(high_halves, _mm256_setzero_si256());
    __m256i is_past = _mm256_cmpgt_epi32(places, _mm256_set1_epi32(count - 1));
    return _mm256_or_si256(_mm256_or_si256(places, is_past), _mm256_xor_si256(is_near, _mm256_set1_epi32(-1)));
}

AVX2 static int take_places_avx2(PyObject **items, Py_ssize_t count, int32_t *ids) {
    const void *table = int_table, *small = small_ints[0];
    int small_count = (int)(small_span / sizeof(PyLongObject));
    __m256i all_bits = _mm256_setzero_si256();
    Py_ssize_t done = 0;
    for (; count - done >= 8; done += 8) {
        __m256i places = _mm256_and_si256(
            places_in(table, INT_TABLE_SIZE, items + done), places_in(small, small_count, items + done));
        all_bits = _mm256_or_si256(all_bits, places);
        _mm256_storeu_si256((__m256i *)(ids + done), _mm256_permute4x64_epi64(places, 0xD8));
    }
    return take_places(items + done, count - done, ids + done) | (negative_lanes(all_bits) != 0);
}
#else
#define take_places_avx2 take_places
#endif

/* take_ids for a list that was decoded, whose ints are mostly shared and so need not be loaded. */
ALWAYS_INLINE Py_ssize_t take_shared_ids(PyObject **items, Py_ssize_t count, int32_t *ids) {
    int is_scalar = id_kernels.store == store_ids_scalar;
    if (!(is_scalar ? take_places(items, count, ids) : take_places_avx2(items, count, ids))) return count;
    for (Py_ssize_t index = 0; index < count; index++) {
        if (ids[index] < 0 && (ids[index] = (int32_t)natural_of(items[index])) < 0) return index;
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
        int was_decoded = shared_value(batch[0]) >= 0 && shared_value(batch[wanted / 3]) >= 0 &&
                          shared_value(batch[wanted / 2]) >= 0 && shared_value(batch[wanted - 1]) >= 0;
        Py_ssize_t taken =
            was_decoded ? take_shared_ids(batch, wanted, ids) : take_ids(batch, wanted, count - done, ids);
        /* The list's next batch loads while this one is written. */
        Py_ssize_t next_end = Py_MIN(count - done, 2 * wanted);
        for (Py_ssize_t ahead = wanted; ahead < next_end; ahead += 8) prefetch_to_l2(batch + ahead);
        done += store_ids(cursor, (const uint8_t *)ids, taken);
        if (taken < wanted) break;
    }
    return done;
}
