/* SPDX-License-Identifier: Apache-2.0
   The inner loop of convolutions and linear layers: the products of one or two pixels with two channels' weights.

   Each pixel's inputs are first staged as signed numbers, so bytes count less 128, in the order that the loop reads
   them, and with zeros up to a whole step. A channel's weights are a row; four-bit ones have the even one in the low
   half of a byte. The last step may read up to 15 bytes past a row, which meet those zeros. */
#ifndef TPU_DOT_H
#define TPU_DOT_H

#include "tpu_runtime.h"

#define TPU_STAGE_BYTES 288 /* for each pixel */

typedef struct {
    int32_t inputs, weights; /* their dtypes */
} tpu_factors;

/* Pixel 0 with channels 0 and 1, then pixel 1. */
typedef struct {
    int32_t a0, a1, b0, b1;
} tpu_sums;

TPU_INLINE int tpu_is_tuned(tpu_factors f) {
    return (TPU_HELIUM || TPU_DSP) && (f.weights == TPU_I8 || (f.weights == TPU_I4 && f.inputs == TPU_U8));
}

/* How many inputs one turn of the loop takes. */
TPU_INLINE int32_t tpu_step(tpu_factors f) {
    if (!tpu_is_tuned(f)) return 2;
    return (TPU_HELIUM ? 16 / tpu_itemsize(f.inputs) : 4) * (f.weights == TPU_I4 ? 2 : 1);
}

TPU_INLINE int32_t tpu_staged_size(tpu_factors f) { return TPU_DSP && tpu_is_tuned(f) ? 2 : tpu_itemsize(f.inputs); }

TPU_INLINE int32_t tpu_weight(const uint8_t *row, int32_t index, int32_t dtype) {
    if (dtype == TPU_I4) return (int8_t)(index & 1 ? row[index >> 1] : row[index >> 1] << 4) >> 4;
    return (int32_t)tpu_load(row + index * tpu_itemsize(dtype), dtype);
}

TPU_INLINE int32_t tpu_staged(tpu_factors f, const uint8_t *stage, int32_t index) {
    return (int32_t)tpu_load(stage + index * tpu_itemsize(f.inputs), f.inputs == TPU_U8 ? TPU_I8 : TPU_I16);
}

#if TPU_HELIUM

TPU_INLINE void tpu_stage_step(tpu_factors f, uint8_t *stage, const uint8_t *raw) {
    uint8x16_t sign = vdupq_n_u8(128);
    if (f.weights == TPU_I4) {
        uint8x16x2_t parted = vld2q_u8(raw);
        vstrbq_u8(stage, veorq_u8(parted.val[0], sign));
        vstrbq_u8(stage + 16, veorq_u8(parted.val[1], sign));
    } else {
        vstrbq_u8(stage, f.inputs == TPU_U8 ? veorq_u8(vldrbq_u8(raw), sign) : vldrbq_u8(raw));
    }
}

TPU_INLINE void tpu_add_bytes(tpu_sums *s, int32_t pixels, const uint8_t *stage, int8x16_t w0, int8x16_t w1) {
    int8x16_t x = vldrbq_s8((const int8_t *)stage);
    s->a0 = vmladavaq_s8(s->a0, x, w0), s->a1 = vmladavaq_s8(s->a1, x, w1);
    if (pixels == 1) return;
    x = vldrbq_s8((const int8_t *)stage + TPU_STAGE_BYTES);
    s->b0 = vmladavaq_s8(s->b0, x, w0), s->b1 = vmladavaq_s8(s->b1, x, w1);
}

TPU_INLINE void tpu_dot_step(tpu_factors f, tpu_sums *s, int32_t pixels, const uint8_t *stage, const uint8_t *row0,
                             const uint8_t *row1) {
    if (f.inputs == TPU_I16) {
        int16x8_t w0 = vldrbq_s16((const int8_t *)row0), w1 = vldrbq_s16((const int8_t *)row1);
        int16x8_t x = vldrhq_s16((const void *)stage);
        s->a0 = vmladavaq_s16(s->a0, x, w0), s->a1 = vmladavaq_s16(s->a1, x, w1);
        if (pixels == 1) return;
        x = vldrhq_s16((const void *)(stage + TPU_STAGE_BYTES));
        s->b0 = vmladavaq_s16(s->b0, x, w0), s->b1 = vmladavaq_s16(s->b1, x, w1);
        return;
    }
    int8x16_t w0 = vldrbq_s8((const int8_t *)row0), w1 = vldrbq_s8((const int8_t *)row1);
    if (f.weights == TPU_I4) {
        tpu_add_bytes(s, pixels, stage, vshlq_n_s8(w0, 4), vshlq_n_s8(w1, 4));
        tpu_add_bytes(s, pixels, stage + 16, vandq_s8(w0, vdupq_n_s8(-16)), vandq_s8(w1, vdupq_n_s8(-16)));
    } else {
        tpu_add_bytes(s, pixels, stage, w0, w1);
    }
}

#elif TPU_DSP

TPU_INLINE void tpu_stage_bytes(uint8_t *stage, uint32_t bytes) {
    const uint32_t less_128 = 0xFF80FF80;
    tpu_store_pair(stage, tpu_add_even_bytes(less_128, bytes), tpu_add_odd_bytes(less_128, bytes));
}

TPU_INLINE void tpu_stage_step(tpu_factors f, uint8_t *stage, const uint8_t *raw) {
    uint32_t first = tpu_load_bytes(raw);
    if (f.inputs == TPU_U8 && f.weights == TPU_I8) {
        tpu_stage_bytes(stage, first);
        return;
    }
    uint32_t second = tpu_load_bytes(raw + 4), lows = tpu_low_halves(first, second), highs = tpu_high_halves(first, second);
    if (f.inputs == TPU_I16) {
        tpu_store_pair(stage, lows, highs);
    } else { /* inputs 0, 4, 2, 6 meet the low halves of four bytes of weights, and 1, 5, 3, 7 the high halves */
        const uint32_t less_128 = 0xFF80FF80;
        tpu_store_pair(stage, tpu_add_even_bytes(less_128, lows), tpu_add_even_bytes(less_128, highs));
        tpu_store_pair(stage + 8, tpu_add_odd_bytes(less_128, lows), tpu_add_odd_bytes(less_128, highs));
    }
}

TPU_INLINE void tpu_add_bytes(tpu_sums *s, int32_t pixels, const uint8_t *stage, uint32_t w0, uint32_t w1) {
    uint32_t even0 = tpu_even_bytes(w0), odd0 = tpu_odd_bytes(w0), even1 = tpu_even_bytes(w1), odd1 = tpu_odd_bytes(w1);
    uint32_t even, odd;
    tpu_load_pair(stage, &even, &odd);
    s->a0 = tpu_add_both_products(tpu_add_both_products(s->a0, even, even0), odd, odd0);
    s->a1 = tpu_add_both_products(tpu_add_both_products(s->a1, even, even1), odd, odd1);
    if (pixels == 1) return;
    tpu_load_pair(stage + TPU_STAGE_BYTES, &even, &odd);
    s->b0 = tpu_add_both_products(tpu_add_both_products(s->b0, even, even0), odd, odd0);
    s->b1 = tpu_add_both_products(tpu_add_both_products(s->b1, even, even1), odd, odd1);
}

TPU_INLINE void tpu_dot_step(tpu_factors f, tpu_sums *s, int32_t pixels, const uint8_t *stage, const uint8_t *row0,
                             const uint8_t *row1) {
    const uint32_t high_halves = 0xF0F0F0F0;
    uint32_t w0 = tpu_load_bytes(row0), w1 = tpu_load_bytes(row1);
    if (f.weights == TPU_I4) {
        tpu_add_bytes(s, pixels, stage, w0 << 4 & high_halves, w1 << 4 & high_halves);
        tpu_add_bytes(s, pixels, stage + 8, w0 & high_halves, w1 & high_halves);
    } else {
        tpu_add_bytes(s, pixels, stage, w0, w1);
    }
}

#endif

/* Stages `count` inputs, a whole number of steps. `raw` may be the end of the stage itself. */
TPU_INLINE void tpu_stage(tpu_factors f, uint8_t *stage, const uint8_t *raw, int32_t count) {
#if TPU_HELIUM || TPU_DSP
    if (tpu_is_tuned(f)) {
        const int32_t step = tpu_step(f);
        TPU_UNROLL(4) for (int32_t k = 0; k < count; k += step)
            tpu_stage_step(f, stage + k * tpu_staged_size(f), raw + k * tpu_itemsize(f.inputs));
        return;
    }
#endif
    for (int32_t k = 0; k < count * tpu_itemsize(f.inputs); k++) stage[k] = f.inputs == TPU_U8 ? raw[k] ^ 128 : raw[k];
}

TPU_INLINE tpu_sums tpu_dot(tpu_factors f, int32_t pixels, const uint8_t *stage, const uint8_t *row0, const uint8_t *row1,
                            int32_t count) {
    tpu_sums s = {0, 0, 0, 0};
#if TPU_HELIUM || TPU_DSP
    if (tpu_is_tuned(f)) {
        const int32_t step = tpu_step(f), halved = f.weights == TPU_I4;
        TPU_UNROLL(4) for (int32_t k = 0; k < count; k += step)
            tpu_dot_step(f, &s, pixels, stage + k * tpu_staged_size(f), row0 + (k >> halved), row1 + (k >> halved));
        if (halved) s.a0 >>= 4, s.a1 >>= 4, s.b0 >>= 4, s.b1 >>= 4; /* they stood in the high halves of bytes */
        return s;
    }
#endif
    TPU_UNROLL(4) for (int32_t k = 0; k < count; k++) {
        int32_t w0 = tpu_weight(row0, k, f.weights), w1 = tpu_weight(row1, k, f.weights);
        int32_t a = tpu_staged(f, stage, k), b = pixels > 1 ? tpu_staged(f, stage + TPU_STAGE_BYTES, k) : 0;
        s.a0 += a * w0, s.a1 += a * w1, s.b0 += b * w0, s.b1 += b * w1;
    }
    return s;
}

/* For 16-bit weights, where even one stage's products may pass 32 bits. */
TPU_INLINE int64_t tpu_wide_dot(tpu_factors f, const uint8_t *stage, const uint8_t *row, int32_t count) {
    int64_t sum = 0;
    for (int32_t k = 0; k < count; k++) sum += tpu_staged(f, stage, k) * tpu_weight(row, k, f.weights);
    return sum;
}

#endif
