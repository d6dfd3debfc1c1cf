/* Turns runs of msgpack's unsigned ints into int32 values and back: the inner loops of a prompt.
 *
 * There is a pair of kernels for each kind of CPU. A kernel handles some leading ids and returns
 * how many, which may be none: a vector kernel leaves what does not fill a block, and every kernel
 * stops before a value that is negative, too large or no int. The scalar pair runs anywhere, and
 * finishes what the others leave.
 */
#pragma once
#include "naturals.h"

typedef struct {
    const char *name;
    /* Reads nothing from `end` on, and writes nothing from ids[count] on. */
    Py_ssize_t (*load)(const uint8_t **cursor, const uint8_t *end, int32_t *ids, Py_ssize_t count);
    /* `ids` may be unaligned. Needs room for 5 bytes an id, and SLACK. */
    Py_ssize_t (*store)(uint8_t **cursor, const uint8_t *ids, Py_ssize_t count);
} IdKernels;

static Py_ssize_t load_ids_scalar(
    const uint8_t **cursor, const uint8_t *end, int32_t *ids, Py_ssize_t count
) {
    const uint8_t *at = *cursor;
    Py_ssize_t done = 0;
    for (; done < count && end - at >= 8; done++) {
        uint64_t size = natural_sizes[at[0]], value = natural_at(at);
        if (size == 0 || value > INT32_MAX) break;
        ids[done] = (int32_t)value;
        at += size;
    }
    *cursor = at;
    return done;
}

static Py_ssize_t store_ids_scalar(uint8_t **cursor, const uint8_t *ids, Py_ssize_t count) {
    uint8_t *at = *cursor;
    Py_ssize_t done = 0;
    for (; done < count; done++) {
        uint32_t id = load32(ids + 4 * done);
        if (id > INT32_MAX) break;
        at = store_natural(at, id);
    }
    *cursor = at;
    return done;
}

/* The kernels that this CPU can run, slowest first, and the pair in use. */
static IdKernels usable_kernels[3] = {{"scalar", load_ids_scalar, store_ids_scalar}};
static int usable_kernel_count = 1;
static IdKernels id_kernels;

#if defined(__x86_64__) && defined(__GNUC__)
#include "id_kernels_x86.h"
#else
static void add_vector_kernels(void) {}
#endif

static void start_id_kernels(void) {
    usable_kernel_count = 1;
    add_vector_kernels();
    id_kernels = usable_kernels[usable_kernel_count - 1];
}

/* Reads ids up to the first that no kernel takes. */
static Py_ssize_t load_ids(const uint8_t **cursor, const uint8_t *end, int32_t *ids, Py_ssize_t count) {
    Py_ssize_t done = id_kernels.load(cursor, end, ids, count);
    done += load_ids_scalar(cursor, end, ids + done, count - done);
    if (done < count && end - *cursor < 8) {
        /* The scalar kernel loads whole words, so the input's last bytes go to it in a copy. */
        uint8_t last[16] = {0};
        const uint8_t *at = last;
        Py_ssize_t left = end - *cursor;
        memcpy(last, *cursor, left);
        Py_ssize_t more = load_ids_scalar(&at, last + left + 7, ids + done, count - done);
        if (at - last > left) return done;
        *cursor += at - last;
        done += more;
    }
    return done;
}

/* Writes ids up to the first negative one. */
static Py_ssize_t store_ids(uint8_t **cursor, const uint8_t *ids, Py_ssize_t count) {
    Py_ssize_t done = id_kernels.store(cursor, ids, count);
    return done + store_ids_scalar(cursor, ids + 4 * done, count - done);
}
