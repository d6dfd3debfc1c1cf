/* Naturals: the ints from 0 to 2**32 - 1, in msgpack's four unsigned forms of up to 5 bytes. */
#pragma once
#include "primitives.h"

/* Writers store whole words, so their caller keeps this many bytes free beyond each value. */
#define SLACK 16

/* A value below 2**32 is written without a branch on its width, which no CPU could predict. */
static const uint64_t natural_forms[3][4] = {
    {0, 0xCCull << 56, 0xCDull << 56, 0xCEull << 56}, /* first byte */
    {1ull << 56, 1ull << 48, 1ull << 40, 1ull << 24}, /* what moves the value up behind it */
    {1, 2, 3, 5},                                     /* size */
};

/* The forms change at multiples of 128, the last time at 512 * 128. */
static uint8_t forms_by_step[513];

/* By first byte: the value's size, or 0 if it is no natural, and how to cut it from a word. */
static uint8_t natural_sizes[256], natural_shifts[256];
static uint32_t natural_masks[256];

static void start_naturals(void) {
    for (int step = 0; step <= 512; step++) forms_by_step[step] = step < 2 ? step : 2 + (step == 512);
    for (int byte = 0; byte < 0x80; byte++) {
        natural_sizes[byte] = 1, natural_shifts[byte] = 56, natural_masks[byte] = 0x7F;
    }
    for (int byte = 0xCC, width = 1; byte <= 0xCE; byte++, width *= 2) {
        natural_sizes[byte] = 1 + width, natural_shifts[byte] = 56 - 8 * width;
        natural_masks[byte] = (uint32_t)((1ull << 8 * width) - 1);
    }
}

/* Loads 8 bytes. */
ALWAYS_INLINE uint64_t natural_at(const uint8_t *at) {
    return load_big_endian(at) >> natural_shifts[at[0]] & natural_masks[at[0]];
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
