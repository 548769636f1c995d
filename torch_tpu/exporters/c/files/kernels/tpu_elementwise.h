/* SPDX-License-Identifier: Apache-2.0
   Ops in which each output depends on one position of the inputs. */
#ifndef TPU_ELEMENTWISE_H
#define TPU_ELEMENTWISE_H

#include "tpu_finish.h"

/* Sums, scalings and products, which are nothing but an end. */
typedef struct {
    tpu_rows rows;
    tpu_end end;
} tpu_arithmetic_layer;

TPU_INLINE void tpu_arithmetic(const tpu_arithmetic_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *b,
                               const uint8_t *section) {
    const tpu_rows *r = &d->rows;
    const int32_t batch = d->end.lanes ? TPU_PANEL : r->width;
    for (int32_t lane = 0; lane < r->width; lane += batch, section += d->end.section_bytes) {
        const int32_t width = r->width % batch ? tpu_min(batch, r->width - lane) : batch;
        const tpu_block block = {&d->end, &r->out, &r->a, &r->b, r->height, width, r->width & 3};
        tpu_finish_block(&block, out + lane * r->out.lane, a + lane * r->a.lane, b + lane * r->b.lane, section);
    }
}

typedef struct {
    tpu_rows rows;
    tpu_end end;
    int32_t lshift;
} tpu_div_layer;

TPU_INLINE void tpu_div(const tpu_div_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *b, const uint8_t *section) {
    TPU_FOR_EACH(d->rows, row, lane) {
        int64_t dividend = tpu_centred(&d->rows.a, a, row, lane) * ((int64_t)1 << d->lshift);
        int64_t divisor = tpu_centred(&d->rows.b, b, row, lane);
        int64_t term = dividend / (divisor ? divisor : 1);
        tpu_put(&d->rows.out, out, row, lane, tpu_finish(&d->end, &d->rows.out, section, lane, term));
    }
}

enum { TPU_PAIR_MAX, TPU_PAIR_MIN, TPU_PAIR_EQ, TPU_PAIR_NE, TPU_PAIR_LT, TPU_PAIR_LE };

typedef struct {
    tpu_rows rows;
    int32_t function;
} tpu_pairwise_layer;

TPU_INLINE int64_t tpu_pair_of(const tpu_pairwise_layer *d, int64_t a, int64_t b) {
    if (d->function == TPU_PAIR_MAX || d->function == TPU_PAIR_MIN) return (a > b) == (d->function == TPU_PAIR_MAX) ? a : b;
    a -= d->rows.a.zero_point;
    b -= d->rows.b.zero_point;
    if (d->function == TPU_PAIR_EQ || d->function == TPU_PAIR_NE) return (a == b) == (d->function == TPU_PAIR_EQ);
    return d->function == TPU_PAIR_LT ? a < b : a <= b;
}

TPU_INLINE void tpu_pairwise(const tpu_pairwise_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *b) {
    const tpu_rows *r = &d->rows;
    TPU_FOR_EACH(*r, row, lane)
        tpu_put(&r->out, out, row, lane, tpu_pair_of(d, tpu_get(&r->a, a, row, lane), tpu_get(&r->b, b, row, lane)));
}

typedef struct {
    tpu_rows rows;
} tpu_select_layer;

TPU_INLINE void tpu_select(const tpu_select_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *b, const uint8_t *c) {
    const tpu_rows *r = &d->rows;
    TPU_FOR_EACH(*r, row, lane) {
        int64_t chosen = tpu_get(&r->a, a, row, lane) ? tpu_get(&r->b, b, row, lane) : tpu_get(&r->c, c, row, lane);
        tpu_put(&r->out, out, row, lane, chosen);
    }
}

enum { TPU_SPACING_EVEN, TPU_SPACING_TURN, TPU_SPACING_LOG };

/* `bits` of the input choose an entry, and the rest interpolate. A table spaced by octaves has entry `middle` at 0. */
typedef struct {
    tpu_rows rows;
    int32_t spacing, bits, middle;
} tpu_lookup_layer;

TPU_INLINE int64_t tpu_look_up(const tpu_lookup_layer *d, const uint8_t *table, int32_t x) {
    const int32_t dtype = d->rows.out.dtype, size = tpu_itemsize(dtype);
    int32_t shift = 16 - d->bits, entry;
    if (d->rows.a.dtype == TPU_U8) return tpu_load(table + x * size, dtype);
    if (d->spacing == TPU_SPACING_LOG) {
        shift = tpu_max(tpu_bit_length((uint32_t)(x < 0 ? ~x : x)) - d->bits - 1, 0);
        entry = (x >> shift) + (x < 0 ? -shift : shift) * (1 << d->bits) + d->middle;
    } else {
        entry = (d->spacing == TPU_SPACING_TURN ? x & 0xFFFF : x + 32768) >> shift;
    }
    int64_t low = tpu_load(table + entry * size, dtype), rise = tpu_load(table + (entry + 1) * size, dtype) - low;
    int32_t rest = x & ((1 << shift) - 1), half = 1 << shift >> 1;
    if (d->spacing != TPU_SPACING_LOG && size < 4) return (int32_t)low + (((int32_t)rise * rest + half) >> shift);
    return low + ((rise * rest + half) >> shift);
}

TPU_INLINE void tpu_lookup(const tpu_lookup_layer *d, uint8_t *out, const uint8_t *a, const uint8_t *table) {
    const tpu_rows *r = &d->rows;
    TPU_FOR_EACH(*r, row, lane) tpu_put(&r->out, out, row, lane, tpu_look_up(d, table, (int32_t)tpu_get(&r->a, a, row, lane)));
}

/* Converts to or from floats, and moves the caller's arrays. There is one scale, or if `scales` one for each lane, as
   the floats' bits. If `checked`, NaN and an integer outside [low, high] are refused. */
typedef struct {
    tpu_rows rows;
    int64_t low, high;
    const int32_t *scales;
    int32_t scale, checked;
} tpu_convert_layer;

#if TPU_USES_FLOAT
/* Rounds half to even without the maths library: in a sum with 1.5 * 2^23, the low bits are a whole number. */
TPU_INLINE int64_t tpu_quantise(const tpu_convert_layer *d, float steps) {
    const int64_t zero = d->rows.out.zero_point, low = d->low - zero, high = d->high - zero;
    const int32_t pivot = 0x4B400000, reach = 1 << 22;
    if (low > -reach && high < reach) {
        int32_t bits = tpu_bits(steps + tpu_float(pivot));
        return tpu_min(tpu_max(bits, pivot + (int32_t)low), pivot + (int32_t)high) - pivot + zero;
    }
    if (steps > 4e18f || steps < -4e18f) return steps > 0 ? d->high : d->low;
    int64_t whole = (int64_t)steps;
    float rest = steps - (float)whole;
    if (rest > 0.5f || (rest == 0.5f && (whole & 1))) whole++;
    if (rest < -0.5f || (rest == -0.5f && (whole & 1))) whole--;
    return tpu_clamp(whole, low, high) + zero;
}
#endif

TPU_INLINE int tpu_convert_element(const tpu_convert_layer *d, uint8_t *out, const uint8_t *a, int32_t row, int32_t lane) {
    const tpu_rows *r = &d->rows;
    int64_t value = tpu_get(&r->a, a, row, lane);
#if TPU_USES_FLOAT
    const float scale = tpu_float(d->scales ? d->scales[lane] : d->scale);
    if (r->a.dtype == TPU_F32 && r->out.dtype != TPU_F32) {
        const int is_nan = (uint32_t)value << 1 > 0xFF000000;
        if (is_nan && d->checked) return TPU_BAD_INPUT;
        value = tpu_quantise(d, is_nan ? 0 : tpu_float(value) / scale);
    } else if (r->a.dtype != TPU_F32 && r->out.dtype == TPU_F32) {
        value = tpu_centred(&r->a, a, row, lane);
        value = tpu_bits((tpu_itemsize(r->a.dtype) < 4 ? (float)(int32_t)value : (float)value) * scale);
    }
#endif
    if (d->checked && r->a.dtype != TPU_F32 && (value < d->low || value > d->high)) return TPU_BAD_INPUT;
    tpu_put(&r->out, out, row, lane, r->out.dtype == TPU_BOOL ? value != 0 : value);
    return TPU_OK;
}

TPU_INLINE int tpu_convert(const tpu_convert_layer *d, uint8_t *out, const uint8_t *a) {
    for (int32_t row = 0; row < d->rows.height; row++)
        TPU_UNROLL(4) for (int32_t lane = 0; lane < d->rows.width; lane++)
            if (tpu_convert_element(d, out, a, row, lane)) return TPU_BAD_INPUT;
    return TPU_OK;
}

#endif
