/* SPDX-License-Identifier: Apache-2.0
   TFLite's add, softmax and 16-bit sigmoid, to the bit. */
#ifndef TPU_TFLITE_H
#define TPU_TFLITE_H

#include "tpu_finish.h"

typedef struct {
    tpu_rows rows;
    tpu_end end;
    int32_t factors[2], shifts[2], lshift, subtract;
} tpu_staged_sum_layer;

/* The rounding `double`, where the result fits 32 bits. */
TPU_INLINE int32_t tpu_rescale(int64_t x, int32_t factor, int32_t shift) {
    const int32_t first = tpu_min(shift, 31), second = shift - first;
    int32_t steps = (int32_t)(((int64_t)(int32_t)x * factor + (1 << (first - 1))) >> first);
    return second ? (steps + (1 << (second - 1)) - (steps < 0)) >> second : steps;
}

TPU_INLINE void tpu_staged_sum(const tpu_staged_sum_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *b,
                               const uint8_t *section) {
    const tpu_rows *r = &d->rows;
    TPU_FOR_EACH(*r, row, lane) {
        int32_t first = tpu_rescale(tpu_centred(&r->a, a, row, lane) * (1 << d->lshift), d->factors[0], d->shifts[0]);
        int32_t second = tpu_rescale(tpu_centred(&r->b, b, row, lane) * (1 << d->lshift), d->factors[1], d->shifts[1]);
        int32_t term = d->subtract ? first - second : first + second;
        tpu_put(&r->out, out, row, lane, tpu_finish(&d->end, &r->out, section, lane, term));
    }
}

/* A value k below its row's maximum weighs exponentials[k], or 0 from `count` on. The sum of the weights has `sum_bits`
   integer bits, and `newton` is the line that starts its reciprocal. */
typedef struct {
    tpu_rows rows;
    const int32_t *exponentials;
    int32_t count, sum_bits, newton[2];
} tpu_tflite_softmax_layer;

TPU_INLINE int64_t tpu_high_product(int64_t a, int64_t b) { return (a * b + (1 << 30)) >> 31; }

TPU_INLINE int64_t tpu_exponential(const tpu_tflite_softmax_layer *d, int64_t below) {
    return below < d->count ? d->exponentials[below] : 0;
}

TPU_INLINE void tpu_tflite_softmax(const tpu_tflite_softmax_layer *d, uint8_t *out, const uint8_t *a) {
    const tpu_rows *r = &d->rows;
    for (int32_t row = 0; row < r->height; row++) {
        int32_t most = 0, length = 32;
        int64_t sum = 0;
        for (int32_t lane = 0; lane < r->width; lane++) most = tpu_max(most, (int32_t)tpu_get(&r->a, a, row, lane));
        for (int32_t lane = 0; lane < r->width; lane++)
            sum += (tpu_exponential(d, most - tpu_get(&r->a, a, row, lane)) + (1 << (d->sum_bits - 1))) >> d->sum_bits;
        for (; sum >> 32; sum >>= 1) length++;
        for (; !(sum >> 31); sum <<= 1) length--;
        int64_t half = sum >> 1, guess = d->newton[0] + tpu_high_product(half, d->newton[1]);
        for (int step = 0; step < 3; step++) guess += 4 * tpu_high_product(guess, (1 << 29) - tpu_high_product(half, guess));
        const int64_t reciprocal = tpu_clamp(2 * guess, 0, INT32_MAX);
        const int32_t shift = length + d->sum_bits - 9;
        for (int32_t lane = 0; lane < r->width; lane++) {
            int64_t share = tpu_high_product(tpu_exponential(d, most - tpu_get(&r->a, a, row, lane)), reciprocal);
            tpu_put(&r->out, out, row, lane, tpu_clamp(((share >> (shift - 1)) + 1) >> 1, 0, 255));
        }
    }
}

/* x * gain >> shift, rounded, is a position among 256 `knots` of the sigmoid, with `bits` fraction bits. */
typedef struct {
    tpu_rows rows;
    const uint16_t *knots;
    int32_t is_tanh, gain, shift, bits;
} tpu_logistic_layer;

TPU_INLINE int32_t tpu_logistic_of(const tpu_logistic_layer *d, int32_t x) {
    const int32_t argument = (x * d->gain + (int32_t)(1u << d->shift >> 1)) >> d->shift, size = tpu_max(argument, -argument);
    const int32_t knot = size >> d->bits, low = d->knots[tpu_min(knot, 255)], high = d->knots[tpu_min(knot + 1, 255)];
    int32_t value = (low << d->bits) + (size & ((1 << d->bits) - 1)) * (high - low);
    if (d->is_tanh) return ((argument > 0) - (argument < 0)) * ((value - (1 << 23) + (1 << 7)) >> 8);
    if (knot >= 255) value = (1 << 25) - (1 << 10);
    return (argument >= 0 ? value + (1 << 9) : (1 << 25) - value + (1 << 9) - 1) >> 10;
}

TPU_INLINE void tpu_logistic(const tpu_logistic_layer *d, uint8_t *out, const uint8_t *a) {
    const tpu_rows *r = &d->rows;
    TPU_FOR_EACH(*r, row, lane) tpu_put(&r->out, out, row, lane, tpu_logistic_of(d, (int32_t)tpu_get(&r->a, a, row, lane)));
}

#endif
