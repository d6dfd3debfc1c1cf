/* Primitives on bytes: their order, and copying, comparing and hashing short strings. */
#pragma once
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if defined(_MSC_VER)
#include <stdlib.h>
#define swap_bytes _byteswap_uint64
#define prefetch(address) ((void)(address))
#define prefetch_to_l2 prefetch
#define ALWAYS_INLINE static __forceinline
#define NEVER_INLINE static __declspec(noinline)
#else
#define swap_bytes __builtin_bswap64
/* Without the empty asm, GCC drops a loop that only prefetches. */
#define prefetch(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)
/* More of these can be under way at once. */
#define prefetch_to_l2(address) do { __builtin_prefetch(address, 0, 2); __asm__ volatile(""); } while (0)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE static __attribute__((noinline))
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
