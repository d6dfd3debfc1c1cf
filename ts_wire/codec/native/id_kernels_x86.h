/* The AVX2 and AVX-512 kernels of id_kernels.h. Only these functions are compiled for those
 * instructions, and they are called only if the CPU has them, so one build runs on any x86-64.
 *
 * Reading. An id is one byte below 0x80, or a marker (CC, CD or CE) and then 1, 2 or 4 bytes. Where
 * one starts depends on all before it, which is what makes a scalar loop slow. A block of 64 bytes
 * is read in two steps instead:
 *   1. Comparisons give a bit for each byte that looks like a marker. It is one unless it lies in
 *      the body of an earlier marker, and a few shifts of those bits settle that (find_starts).
 *   2. For every byte, the id is worked out that would start there. Those of the true starts are
 *      then packed together.
 *
 * Writing. Four ids have one of 256 combinations of widths, and a table has the byte shuffle that
 * spells each combination (store_four).
 */
#pragma once
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define AVX512 __attribute__((target("avx512f,avx512bw,avx2,bmi,bmi2,popcnt")))

enum {
    BLOCK = 64,
    BLOCK_REACH = 80, /* the loads of a block's last ids go this far */
    SPARE_IDS = 16,   /* a whole vector is stored, however few ids it holds */
};

/* Bit n is about byte n of a block. */
typedef struct {
    uint64_t cc, cd, ce;
    uint64_t high;      /* the byte's top bit */
    uint64_t next_high; /* that of the byte after it */
} BlockBits;

ALWAYS_INLINE uint64_t bodies_of(uint64_t markers, BlockBits bits) {
    uint64_t longest = markers & bits.ce;
    return markers << 1 | (markers & ~bits.cc) << 2 | longest << 3 | longest << 4;
}

/* Returns a bit for each id that starts in the block, or 0 if the block holds anything else or
 * more than `room` ids. `spill` has a bit for each byte that an id of the block before reaches. */
ALWAYS_INLINE uint64_t find_starts(BlockBits bits, uint64_t *spill, Py_ssize_t room) {
    uint64_t candidates = (bits.cc | bits.cd | bits.ce) & ~*spill, markers, bodies;
    /* Each round is right about one more marker at least, and two rounds nearly always do. */
    uint64_t guess = candidates & ~bodies_of(candidates & ~bodies_of(candidates, bits), bits);
    do {
        markers = guess;
        bodies = bodies_of(markers, bits);
        guess = candidates & ~bodies;
    } while (guess != markers);
    uint64_t starts = ~(bodies | *spill), longest = markers & bits.ce;
    uint64_t others = (starts & bits.high & ~markers) | (longest & bits.next_high);
    if (others || __builtin_popcountll(starts) > room) return 0;
    *spill = markers >> 63 | (markers & ~bits.cc) >> 62 | longest >> 61 | longest >> 60;
    return starts;
}

/* For each of 8 bytes in a row, the 4 after it as a big-endian number. */
#define BODY_BYTES(at) at + 4, at + 3, at + 2, at + 1
#define FOUR_BODIES(at) BODY_BYTES(at), BODY_BYTES(at + 1), BODY_BYTES(at + 2), BODY_BYTES(at + 3)

/* For each set of 8 bits, their positions. */
static uint32_t set_positions[256][8] __attribute__((aligned(32)));

AVX2 ALWAYS_INLINE uint64_t top_bits(__m256i low, __m256i high) {
    return (uint32_t)_mm256_movemask_epi8(low) | (uint64_t)(uint32_t)_mm256_movemask_epi8(high) << 32;
}

AVX2 ALWAYS_INLINE uint64_t equal_bits(__m256i low, __m256i high, uint8_t byte) {
    __m256i wanted = _mm256_set1_epi8((char)byte);
    return top_bits(_mm256_cmpeq_epi8(low, wanted), _mm256_cmpeq_epi8(high, wanted));
}

AVX2 static Py_ssize_t load_ids_avx2(
    const uint8_t **cursor, const uint8_t *end, int32_t *ids, Py_ssize_t count
) {
    const __m256i body_bytes = _mm256_setr_epi8(FOUR_BODIES(0), FOUR_BODIES(4));
    /* Each byte goes to the top of a lane, where a marker makes the lane negative. */
    const __m256i first_bytes = _mm256_or_si256(
        _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 24), _mm256_set1_epi32(0x808080));
    /* By a marker's low three bits, how many bits of those 4 bytes are not its own. */
    const __m256i excess_bits = _mm256_setr_epi32(0, 0, 0, 0, 24, 16, 0, 0);
    const uint8_t *at = *cursor;
    Py_ssize_t done = 0;
    uint64_t spill = 0;
    for (; end - at >= BLOCK_REACH; at += BLOCK) {
        __m256i low = _mm256_loadu_si256((const __m256i *)at);
        __m256i high = _mm256_loadu_si256((const __m256i *)(at + 32));
        BlockBits bits = {equal_bits(low, high, 0xCC), equal_bits(low, high, 0xCD),
                          equal_bits(low, high, 0xCE), top_bits(low, high), 0};
        bits.next_high = bits.high >> 1 | (uint64_t)(at[BLOCK] >> 7) << 63;
        uint64_t starts = find_starts(bits, &spill, count - done - SPARE_IDS);
        if (starts == 0) break;
        for (int offset = 0; offset < BLOCK; offset += 8) {
            uint8_t chosen = (uint8_t)(starts >> offset);
            __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(at + offset)));
            __m256i on_top = _mm256_shuffle_epi8(bytes, first_bytes), first = _mm256_srli_epi32(on_top, 24);
            __m256i body = _mm256_srlv_epi32(
                _mm256_shuffle_epi8(bytes, body_bytes), _mm256_permutevar8x32_epi32(excess_bits, first));
            __m256i all = _mm256_castps_si256(_mm256_blendv_ps(
                _mm256_castsi256_ps(first), _mm256_castsi256_ps(body), _mm256_castsi256_ps(on_top)));
            __m256i positions = _mm256_load_si256((const __m256i *)set_positions[chosen]);
            _mm256_storeu_si256((__m256i *)(ids + done), _mm256_permutevar8x32_epi32(all, positions));
            done += __builtin_popcount(chosen);
        }
    }
    *cursor = at + __builtin_popcountll(spill);
    return done;
}

AVX512 static Py_ssize_t load_ids_avx512(
    const uint8_t **cursor, const uint8_t *end, int32_t *ids, Py_ssize_t count
) {
    /* A byte shuffle stays within 16 bytes, so each quarter first gets the 8 bytes that it needs. */
    const __m512i spread = _mm512_setr_epi32(0, 1, 0, 0, 1, 2, 0, 0, 2, 3, 0, 0, 3, 4, 0, 0);
    const __m512i body_bytes = _mm512_broadcast_i32x4(_mm_setr_epi8(FOUR_BODIES(0)));
    const __m512i excess_bits = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 24, 16, 0, 0);
    const uint8_t *at = *cursor;
    Py_ssize_t done = 0;
    uint64_t spill = 0;
    for (; end - at >= BLOCK_REACH; at += BLOCK) {
        __m512i block = _mm512_loadu_si512(at);
        BlockBits bits = {_mm512_cmpeq_epi8_mask(block, _mm512_set1_epi8((char)0xCC)),
                          _mm512_cmpeq_epi8_mask(block, _mm512_set1_epi8((char)0xCD)),
                          _mm512_cmpeq_epi8_mask(block, _mm512_set1_epi8((char)0xCE)),
                          _mm512_movepi8_mask(block), 0};
        bits.next_high = bits.high >> 1 | (uint64_t)(at[BLOCK] >> 7) << 63;
        uint64_t starts = find_starts(bits, &spill, count - done - SPARE_IDS);
        if (starts == 0) break;
        for (int offset = 0; offset < BLOCK; offset += 16) {
            __mmask16 chosen = (__mmask16)(starts >> offset);
            __m256i bytes = _mm256_loadu_si256((const __m256i *)(at + offset));
            __m512i first = _mm512_cvtepu8_epi32(_mm256_castsi256_si128(bytes));
            __m512i body = _mm512_shuffle_epi8(
                _mm512_permutexvar_epi32(spread, _mm512_castsi256_si512(bytes)), body_bytes);
            __m512i all = _mm512_mask_srlv_epi32(
                first, (__mmask16)(bits.high >> offset), body, _mm512_permutexvar_epi32(first, excess_bits));
            _mm512_storeu_si512(ids + done, _mm512_maskz_compress_epi32(chosen, all));
            done += __builtin_popcount(chosen);
        }
    }
    *cursor = at + __builtin_popcountll(spill);
    return done;
}

/* By the forms of four ids: the first 16 bytes that spell them, and how many there are in all. A
 * byte is a marker, or else the position of the byte of the ids that goes there. The index has the
 * low bits of the four forms, then their high bits. */
static uint8_t spellings[256][16] __attribute__((aligned(16)));
static uint8_t spelling_sizes[256];

AVX2 ALWAYS_INLINE uint8_t *store_four(uint8_t *at, const uint8_t *ids, unsigned forms) {
    __m128i spelling = _mm_load_si128((const __m128i *)spellings[forms]);
    __m128i bodies = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)ids), spelling);
    uint8_t *after = at + spelling_sizes[forms];
    /* Any bytes past the 16th are the last id's own. The second store mends what this one spoils. */
    uint32_t last = __builtin_bswap32(load32(ids + 12));
    memcpy(after - 4, &last, 4);
    _mm_storeu_si128((__m128i *)at, _mm_blendv_epi8(bodies, spelling, spelling));
    return after;
}

AVX2 ALWAYS_INLINE unsigned negative_lanes(__m256i lanes) {
    return (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(lanes));
}

AVX2 static Py_ssize_t store_ids_avx2(uint8_t **cursor, const uint8_t *ids, Py_ssize_t count) {
    uint8_t *at = *cursor;
    Py_ssize_t done = 0;
    for (; count - done >= 8; done += 8, ids += 32) {
        __m256i lanes = _mm256_loadu_si256((const __m256i *)ids);
        if (negative_lanes(lanes)) break;
        __m256i over_7 = _mm256_cmpgt_epi32(lanes, _mm256_set1_epi32(0x7F));
        __m256i over_8 = _mm256_cmpgt_epi32(lanes, _mm256_set1_epi32(0xFF));
        __m256i over_16 = _mm256_cmpgt_epi32(lanes, _mm256_set1_epi32(0xFFFF));
        unsigned low = negative_lanes(_mm256_xor_si256(_mm256_xor_si256(over_7, over_8), over_16));
        unsigned high = negative_lanes(over_8);
        at = store_four(at, ids, (low & 15) | (high & 15) << 4);
        at = store_four(at, ids + 16, low >> 4 | (high & 0xF0));
    }
    *cursor = at;
    return done;
}

AVX512 static Py_ssize_t store_ids_avx512(uint8_t **cursor, const uint8_t *ids, Py_ssize_t count) {
    uint8_t *at = *cursor;
    Py_ssize_t done = 0;
    for (; count - done >= 16; done += 16, ids += 64) {
        __m512i lanes = _mm512_loadu_si512(ids);
        if (_mm512_cmplt_epi32_mask(lanes, _mm512_setzero_si512())) break;
        unsigned over_7 = _mm512_cmpgt_epi32_mask(lanes, _mm512_set1_epi32(0x7F));
        unsigned over_8 = _mm512_cmpgt_epi32_mask(lanes, _mm512_set1_epi32(0xFF));
        unsigned over_16 = _mm512_cmpgt_epi32_mask(lanes, _mm512_set1_epi32(0xFFFF));
        uint32_t forms = _pdep_u32(over_7 ^ over_8 ^ over_16, 0x0F0F0F0F) | _pdep_u32(over_8, 0xF0F0F0F0);
        for (int quarter = 0; quarter < 4; quarter++) {
            at = store_four(at, ids + 16 * quarter, (uint8_t)(forms >> 8 * quarter));
        }
    }
    *cursor = at;
    return done;
}

static void fill_vector_tables(void) {
    for (int bits = 0; bits < 256; bits++) {
        uint8_t spelling[20] = {0};
        int found = 0, size = 0;
        for (int position = 0; position < 8; position++) {
            if (bits >> position & 1) set_positions[bits][found++] = position;
        }
        for (int id = 0; id < 4; id++) {
            int form = (bits >> id & 1) | (bits >> (id + 4) & 1) << 1;
            if (form > 0) spelling[size++] = 0xCB + form;
            for (int byte = form > 0 ? 1 << (form - 1) : 1; byte-- > 0;) spelling[size++] = 4 * id + byte;
        }
        memcpy(spellings[bits], spelling, 16);
        spelling_sizes[bits] = size;
    }
}

static void add_vector_kernels(void) {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi") ||
        !__builtin_cpu_supports("bmi2") || !__builtin_cpu_supports("popcnt")) {
        return;
    }
    fill_vector_tables();
    usable_kernels[usable_kernel_count++] = (IdKernels){"avx2", load_ids_avx2, store_ids_avx2};
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
        usable_kernels[usable_kernel_count++] = (IdKernels){"avx512", load_ids_avx512, store_ids_avx512};
    }
}
