/* SPDX-License-Identifier: Apache-2.0
   Ops that combine whole axes or rows. */
#ifndef TPU_REDUCTIONS_H
#define TPU_REDUCTIONS_H

#include "tpu_finish.h"

/* The lanes of `a` and the rows of `b` run along the depth. `wide` sums have 64 bits. */
typedef struct {
    tpu_rows rows;
    tpu_end end;
    int32_t depth, wide;
} tpu_matmul_layer;

TPU_INLINE void tpu_matmul(const tpu_matmul_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *b,
                           const uint8_t *section) {
    const tpu_rows *r = &d->rows;
    TPU_FOR_EACH(*r, row, lane) {
        int64_t wide = 0;
        int32_t narrow = 0;
        TPU_UNROLL(4) for (int32_t k = 0; k < d->depth; k++) {
            int32_t left = (int32_t)tpu_centred(&r->a, a, row, k), right = (int32_t)tpu_centred(&r->b, b, k, lane);
            if (d->wide) wide += (int64_t)left * right;
            else narrow += left * right;
        }
        tpu_put(&r->out, out, row, lane, tpu_finish(&d->end, &r->out, section, lane, d->wide ? wide : narrow));
    }
}

enum { TPU_REDUCE_SUM, TPU_REDUCE_MAX, TPU_REDUCE_MIN, TPU_REDUCE_ARGMAX, TPU_REDUCE_ARGMIN };

/* The axes that shrink have `sizes` and `strides`, innermost first, and `depth` elements together. */
typedef struct {
    tpu_rows rows;
    tpu_end end;
    int32_t mode, depth, rank, sizes[8], strides[8];
} tpu_reduce_layer;

TPU_INLINE int32_t tpu_reduced_offset(const tpu_reduce_layer *d, int32_t position) {
    int32_t offset = 0, axis = 0;
    for (; axis + 1 < d->rank; position /= d->sizes[axis++]) offset += position % d->sizes[axis] * d->strides[axis];
    return offset + position * d->strides[axis];
}

TPU_INLINE void tpu_reduce(const tpu_reduce_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *section) {
    const tpu_rows *r = &d->rows;
    const int greatest = d->mode == TPU_REDUCE_MAX || d->mode == TPU_REDUCE_ARGMAX;
    TPU_FOR_EACH(*r, row, lane) {
        int64_t result = d->mode == TPU_REDUCE_SUM ? 0 : tpu_get(&r->a, a, row, lane);
        int32_t best = 0;
        for (int32_t position = 0; position < d->depth; position++) {
            int64_t seen = tpu_get(&r->a, a + tpu_reduced_offset(d, position), row, lane);
            if (d->mode == TPU_REDUCE_SUM) result += seen - r->a.zero_point;
            else if (greatest ? seen > result : seen < result) result = seen, best = position;
        }
        if (d->mode == TPU_REDUCE_ARGMAX || d->mode == TPU_REDUCE_ARGMIN) result = best;
        tpu_put(&r->out, out, row, lane, tpu_finish(&d->end, &r->out, section, lane, result));
    }
}

/* Gives the positions of the first rows.width of a row's `length` values, in order. Of equal ones the earlier wins. */
typedef struct {
    tpu_rows rows;
    int32_t length, descending;
} tpu_sort_layer;

TPU_INLINE void tpu_sort(const tpu_sort_layer *d, uint8_t *out, const uint8_t *a) {
    const tpu_rows *r = &d->rows;
    for (int32_t row = 0; row < r->height; row++)
        for (int32_t position = 0; position < d->length; position++) {
            const int64_t value = tpu_get(&r->a, a, row, position);
            int32_t place = tpu_min(position, r->width);
            for (; place > 0; place--) {
                const int64_t rival = tpu_get(&r->out, out, row, place - 1), held = tpu_get(&r->a, a, row, (int32_t)rival);
                if (d->descending ? value <= held : value >= held) break;
                if (place < r->width) tpu_put(&r->out, out, row, place, rival);
            }
            if (place < r->width) tpu_put(&r->out, out, row, place, position);
        }
}

/* Each row has `row_bytes` of parameters: the rows of `a` that it reads, counted from `first`; then their weights. */
typedef struct {
    tpu_rows rows;
    tpu_end end;
    int32_t taps, row_bytes, first;
} tpu_resample_layer;

TPU_INLINE void tpu_resample(const tpu_resample_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *parameters) {
    const tpu_rows *r = &d->rows;
    TPU_FOR_EACH(*r, row, lane) {
        const uint8_t *own = parameters + row * d->row_bytes;
        int64_t result = 0;
        for (int32_t tap = 0; tap < d->taps; tap++) {
            int64_t seen = tpu_get(&r->a, a, tpu_word(own, tap) - d->first, lane);
            if (d->end.terms) result += (seen - r->a.zero_point) * tpu_word(own, d->taps + tap);
            else if (tap == 0 || seen > result) result = seen;
        }
        tpu_put(&r->out, out, row, lane, tpu_finish(&d->end, &r->out, parameters, lane, result));
    }
}

/* min(distance below the row's maximum, limit) * multiplier >> rshift is a base-2 exponent of `exponent_bits` fraction
   bits. `cubic` approximates 2^-f, and the term has `term_bits`. `b`, if there is one, is the mask. */
typedef struct {
    tpu_rows rows;
    tpu_end end;
    int32_t multiplier, rshift, limit, exponent_bits, term_bits, cubic[3];
} tpu_softmax_layer;

TPU_INLINE int32_t tpu_power(const tpu_softmax_layer *d, int32_t below) {
    const int32_t bits = d->exponent_bits, one = 1 << bits, *cubic = d->cubic;
    int32_t exponent = tpu_min(below, d->limit) * d->multiplier >> d->rshift, f = exponent & (one - 1);
    int32_t fraction = one - (f * (cubic[0] - (f * (cubic[1] - (f * cubic[2] >> bits)) >> bits)) >> bits);
    return fraction << (d->term_bits - bits) >> tpu_min(exponent >> bits, 31);
}

TPU_INLINE void tpu_softmax(const tpu_softmax_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *mask,
                            const uint8_t *section) {
    const tpu_rows *r = &d->rows;
#define TPU_KEPT(lane) (!r->b.dtype || tpu_get(&r->b, mask, row, lane))
#define TPU_LOGIT(lane) ((int32_t)tpu_get(&r->a, a, row, lane))
    for (int32_t row = 0; row < r->height; row++) {
        int32_t most = INT32_MIN;
        int64_t sum = 0;
        for (int32_t lane = 0; lane < r->width; lane++)
            if (TPU_KEPT(lane)) most = tpu_max(most, TPU_LOGIT(lane));
        for (int32_t lane = 0; lane < r->width; lane++)
            if (TPU_KEPT(lane)) sum += tpu_power(d, most - TPU_LOGIT(lane));
        const int32_t reciprocal = sum ? (int32_t)(((int64_t)1 << (d->term_bits + 30)) / sum) : 0;
        for (int32_t lane = 0; lane < r->width; lane++) {
            int64_t term = TPU_KEPT(lane) ? (int64_t)tpu_power(d, most - TPU_LOGIT(lane)) * reciprocal >> 30 : 0;
            tpu_put(&r->out, out, row, lane, tpu_finish(&d->end, &r->out, section, lane, term));
        }
    }
#undef TPU_KEPT
#undef TPU_LOGIT
}

/* A row that may pass `limit`, if that is not 0, is first shifted to within it. The term has `term_bits`. */
typedef struct {
    tpu_rows rows;
    tpu_end end;
    int64_t eps;
    int32_t centre, limit, term_bits;
} tpu_norm_layer;

TPU_INLINE int32_t tpu_shifted(const tpu_norm_layer *d, const uint8_t *a, int32_t row, int32_t lane, int shift) {
    return ((int32_t)tpu_centred(&d->rows.a, a, row, lane) + (1 << shift >> 1)) >> shift;
}

TPU_INLINE void tpu_norm(const tpu_norm_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *section) {
    const tpu_rows *r = &d->rows;
    for (int32_t row = 0; row < r->height; row++) {
        int32_t most = 0, sum = 0;
        int64_t squares = 0;
        int shift = 0, headroom = 0;
        for (int32_t lane = 0; d->limit && lane < r->width; lane++)
            most = tpu_max(most, tpu_max(tpu_shifted(d, a, row, lane, 0), -tpu_shifted(d, a, row, lane, 0)));
        while (most > d->limit << shift) shift++;
        for (int32_t lane = 0; lane < r->width; lane++) {
            int32_t value = tpu_shifted(d, a, row, lane, shift);
            sum += d->centre ? value : 0;
            squares += (int64_t)value * value;
        }
        int64_t spread = r->width * squares - (int64_t)sum * sum + tpu_clamp(d->eps >> 2 * shift, 1, INT64_MAX);
        for (; spread < (int64_t)1 << 60; spread <<= 2) headroom++;
        const int32_t reciprocal = (int32_t)(((int64_t)1 << 60) / tpu_square_root(spread));
        for (int32_t lane = 0; lane < r->width; lane++) {
            int64_t deviation = (int64_t)r->width * tpu_shifted(d, a, row, lane, shift) - sum;
            int64_t term = deviation * reciprocal >> (60 - d->term_bits - headroom);
            tpu_put(&r->out, out, row, lane, tpu_finish(&d->end, &r->out, section, lane, term));
        }
    }
}

#endif
