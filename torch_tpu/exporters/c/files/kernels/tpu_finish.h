/* SPDX-License-Identifier: Apache-2.0
   The end of every arithmetic op: clamp(round((a * first + b * second + offset) / 2^(32 + shift)) + zero_point). */
#ifndef TPU_FINISH_H
#define TPU_FINISH_H

#include "tpu_runtime.h"

typedef struct {
    int64_t offset;
    int32_t first, second, shift;
} tpu_scaling;

/* Channels have `shared` in common, unless there are `lanes`. Then a section of parameters serves that many, with the
   arrays i32 offset_low, offset_high, first, and for two terms second; and i8 shift.

   An end is `quick` if its terms, times 2^boost, fit 32 bits, and no shift is negative. Its offset then holds the half
   that rounds, so the result comes from the total's upper word alone. To round away from zero, the offset is short by
   `away`, which is given back to totals that are not negative. */
typedef struct {
    int64_t low, high; /* for a float output, the floats' bits */
    tpu_scaling shared;
    int32_t terms, product, rounding, lanes, section_bytes, quick, boost;
    uint32_t away;
} tpu_end;

TPU_INLINE tpu_scaling tpu_scaling_of(const tpu_end *end, const uint8_t *section, int32_t lane) {
    tpu_scaling s = end->shared;
    if (end->lanes) {
        uint64_t upper = (uint32_t)tpu_word(section, end->lanes + lane);
        s.offset = (int64_t)(upper << 32 | (uint32_t)tpu_word(section, lane));
        s.first = tpu_word(section, 2 * end->lanes + lane);
        s.second = end->terms > 1 ? tpu_word(section, 3 * end->lanes + lane) : 0;
        s.shift = (int8_t)section[4 * (2 + end->terms) * end->lanes + lane];
    }
    return s;
}

/* Totals are unsigned because an offset that holds a zero point may wrap, though the whole never does. */
TPU_INLINE uint64_t tpu_add_product(uint64_t total, int32_t a, int32_t b) {
#if TPU_DSP
    uint32_t low = (uint32_t)total, high = (uint32_t)(total >> 32);
    __asm__("smlal %0, %1, %2, %3" : "+r"(low), "+r"(high) : "r"(a), "r"(b));
    return (uint64_t)high << 32 | low;
#else
    return total + (uint64_t)((int64_t)a * b);
#endif
}

TPU_INLINE int32_t tpu_requantise_quickly(const tpu_end *end, tpu_scaling s, int32_t zero_point, int32_t a, int32_t b) {
    uint64_t total = tpu_add_product((uint64_t)s.offset, a * (1 << end->boost), s.first);
    if (end->terms > 1) total = tpu_add_product(total, b * (1 << end->boost), s.second);
    if (end->away) total += total >> 63 ? 0 : end->away;
    int32_t upper = (int32_t)(total >> 32), steps = upper >> s.shift;
    if (end->rounding == TPU_HALF_EVEN && !(uint32_t)total && !(upper & ((1 << s.shift) - 1))) steps &= ~1;
    return tpu_min(tpu_max(steps + zero_point, (int32_t)end->low), (int32_t)end->high);
}

TPU_INLINE int64_t tpu_requantise(const tpu_end *end, tpu_scaling s, const tpu_operand *out, int64_t a, int64_t b) {
    if (end->quick) return tpu_requantise_quickly(end, s, (int32_t)out->zero_point, (int32_t)a, (int32_t)b);
    int64_t total = (int64_t)((uint64_t)a * (uint64_t)s.first + (uint64_t)b * (uint64_t)s.second + (uint64_t)s.offset);
#if TPU_USES_FLOAT
    if (out->dtype == TPU_F32) {
        float real = (float)total * tpu_float((int64_t)(127 - 32 - s.shift) << 23);
        return real < tpu_float(end->low) ? end->low : real > tpu_float(end->high) ? end->high : tpu_bits(real);
    }
#endif
    return tpu_clamp(tpu_shift_round(total, 32 + s.shift, end->rounding) + out->zero_point, end->low, end->high);
}

/* The stored output for one term in the tile's `channel`. An op that has no end gives its result as it is. */
TPU_INLINE int64_t tpu_finish(const tpu_end *end, const tpu_operand *out, const uint8_t *parameters, int32_t channel,
                              int64_t term) {
    if (!end->terms) return term;
    const uint8_t *section = parameters + (uint32_t)channel / TPU_PANEL * (uint32_t)end->section_bytes;
    return tpu_requantise(end, tpu_scaling_of(end, section, channel & (TPU_PANEL - 1)), out, term, 0);
}

/* Terms in memory, and where their results go. `ragged` says that the width may be no multiple of four. */
typedef struct {
    const tpu_end *end;
    const tpu_operand *out, *a, *b;
    int32_t height, width, ragged;
} tpu_block;

TPU_INLINE void tpu_finish_element(const tpu_block *k, tpu_scaling s, uint8_t *out, const uint8_t *a, const uint8_t *b,
                                   int32_t row, int32_t lane) {
    int64_t first = tpu_centred(k->a, a, row, lane), second = k->b->dtype ? tpu_centred(k->b, b, row, lane) : 0;
    if (k->end->product) first *= second;
    tpu_put(k->out, out, row, lane, tpu_requantise(k->end, s, k->out, first, k->end->product ? 0 : second));
}

#if TPU_HELIUM
typedef struct {
    uint32x4_t offset_low;
    int32x4_t offset_high, first, second, lshift;
} tpu_scalings;

TPU_INLINE int32x4_t tpu_load_lanes(const uint8_t *at, int32_t dtype, int32_t ragged, mve_pred16_t used) {
    const void *data = at;
    if (dtype == TPU_I32) return ragged ? vldrwq_z_s32(data, used) : vldrwq_s32(data);
    if (dtype == TPU_I16) return ragged ? vldrhq_z_s32(data, used) : vldrhq_s32(data);
    if (dtype == TPU_I8) return ragged ? vldrbq_z_s32(data, used) : vldrbq_s32(data);
    return vreinterpretq_s32_u32(ragged ? vldrbq_z_u32(at, used) : vldrbq_u32(at));
}

TPU_INLINE void tpu_store_lanes(uint8_t *at, int32_t dtype, int32x4_t values, int32_t ragged, mve_pred16_t used) {
    void *data = at;
    if (ragged) {
        if (dtype == TPU_I32) TPU_PARTLY(at, vstrwq_p_s32(data, values, used));
        else if (dtype == TPU_I16) TPU_PARTLY(at, vstrhq_p_s32(data, values, used));
        else TPU_PARTLY(at, vstrbq_p_s32(data, values, used));
    } else {
        if (dtype == TPU_I32) vstrwq_s32(data, values);
        else if (dtype == TPU_I16) vstrhq_s32(data, values);
        else vstrbq_s32(data, values);
    }
}

TPU_INLINE tpu_scalings tpu_scalings_of(const tpu_block *k, const uint8_t *section, int32_t lane, mve_pred16_t used) {
    const tpu_end *end = k->end;
    const uint8_t *words = section + (end->lanes ? 4 * lane : 0);
    tpu_scalings s;
    if (!end->lanes) {
        s.offset_low = vdupq_n_u32((uint32_t)end->shared.offset);
        s.offset_high = vdupq_n_s32((int32_t)(end->shared.offset >> 32));
        s.first = vdupq_n_s32(end->shared.first);
        s.second = vdupq_n_s32(end->shared.second);
        s.lshift = vdupq_n_s32(-end->shared.shift);
        return s;
    }
    s.offset_low = vreinterpretq_u32_s32(tpu_load_lanes(words, TPU_I32, k->ragged, used));
    s.offset_high = tpu_load_lanes(words + 4 * end->lanes, TPU_I32, k->ragged, used);
    s.first = tpu_load_lanes(words + 8 * end->lanes, TPU_I32, k->ragged, used);
    s.second = end->terms > 1 ? tpu_load_lanes(words + 12 * end->lanes, TPU_I32, k->ragged, used) : s.first;
    s.lshift = vnegq_s32(tpu_load_lanes(section + 4 * (2 + end->terms) * end->lanes + lane, TPU_I8, k->ragged, used));
    return s;
}

TPU_INLINE int32x4_t tpu_centred_lanes(const tpu_block *k, const tpu_operand *x, const uint8_t *data, int32_t row,
                                       int32_t lane, mve_pred16_t used) {
    if (!x->lane) return vdupq_n_s32((int32_t)tpu_centred(x, data, row, 0));
    int32x4_t stored = tpu_load_lanes(data + row * x->row + lane * x->lane, x->dtype, k->ragged, used);
    return x->zero_point ? vsubq_n_s32(stored, (int32_t)x->zero_point) : stored;
}

/* The top bit of half a sum is the sum's carry. */
TPU_INLINE int32x4_t tpu_carries(uint32x4_t a, uint32x4_t b) {
    return vreinterpretq_s32_u32(vshrq_n_u32(vhaddq_u32(a, b), 31));
}

TPU_INLINE void tpu_add_products(uint32x4_t *low, int32x4_t *high, int32x4_t term, int32_t boost, int32x4_t factor) {
    if (boost) term = vshlq_r_s32(term, boost);
    uint32x4_t bottom = vreinterpretq_u32_s32(vmulq_s32(term, factor));
    *high = vaddq_s32(vaddq_s32(*high, vmulhq_s32(term, factor)), tpu_carries(*low, bottom));
    *low = vaddq_u32(*low, bottom);
}

TPU_INLINE void tpu_finish_lanes(const tpu_block *k, const tpu_scalings *s, uint8_t *out, const uint8_t *a,
                                 const uint8_t *b, int32_t row, int32_t lane, mve_pred16_t used) {
    const tpu_end *end = k->end;
    uint32x4_t low = s->offset_low;
    int32x4_t high = s->offset_high, term = tpu_centred_lanes(k, k->a, a, row, lane, used);
    if (end->product) term = vmulq_s32(term, tpu_centred_lanes(k, k->b, b, row, lane, used));
    tpu_add_products(&low, &high, term, end->boost, s->first);
    if (end->terms > 1) tpu_add_products(&low, &high, tpu_centred_lanes(k, k->b, b, row, lane, used), end->boost, s->second);
    if (end->away) high = vaddq_s32(high, vbicq_s32(tpu_carries(low, vdupq_n_u32(end->away)), vshrq_n_s32(high, 31)));
    int32x4_t steps = vshlq_s32(high, s->lshift);
    if (end->rounding == TPU_HALF_EVEN) {
        int32x4_t rest = vorrq_s32(vreinterpretq_s32_u32(low), vshlq_s32(high, vaddq_n_s32(s->lshift, 32)));
        uint32x4_t is_no_tie = vminq_u32(vreinterpretq_u32_s32(rest), vdupq_n_u32(1)); /* GCC 12 crashes on a select */
        steps = vandq_s32(steps, vorrq_s32(vreinterpretq_s32_u32(is_no_tie), vdupq_n_s32(-2)));
    }
    if (k->out->zero_point) steps = vaddq_n_s32(steps, (int32_t)k->out->zero_point);
    if (k->out->dtype == TPU_U8 && end->low == 0 && end->high == 255) /* saturates into the low byte */
        steps = vreinterpretq_s32_u32(vshrq_n_u32(vqshluq_n_s32(steps, 24), 24));
    else
        steps = vminq_s32(vmaxq_s32(steps, vdupq_n_s32((int32_t)end->low)), vdupq_n_s32((int32_t)end->high));
    tpu_store_lanes(out + row * k->out->row + lane * k->out->lane, k->out->dtype, steps, k->ragged, used);
}

TPU_INLINE int tpu_has_lanes(const tpu_operand *x) {
    return x->dtype != TPU_I64 && (x->lane == 0 || x->lane == tpu_itemsize(x->dtype));
}
#endif

/* With a scaling for each channel, the block is at most as wide as its `section`. */
TPU_INLINE void tpu_finish_block(const tpu_block *k, uint8_t *out, const uint8_t *a, const uint8_t *b,
                                 const uint8_t *section) {
#if TPU_HELIUM
    if (k->end->quick && tpu_has_lanes(k->a) && tpu_has_lanes(k->b) && tpu_has_lanes(k->out)) {
        for (int32_t lane = 0; lane < k->width; lane += 4) {
            mve_pred16_t used = k->ragged ? vctp32q((uint32_t)(k->width - lane)) : 0;
            tpu_scalings s = tpu_scalings_of(k, section, lane, used);
            TPU_UNROLL(2) for (int32_t row = 0; row < k->height; row++) tpu_finish_lanes(k, &s, out, a, b, row, lane, used);
        }
        return;
    }
#endif
    if (!k->end->lanes) {
        for (int32_t row = 0; row < k->height; row++)
            for (int32_t lane = 0; lane < k->width; lane++) tpu_finish_element(k, k->end->shared, out, a, b, row, lane);
        return;
    }
    for (int32_t lane = 0; lane < k->width; lane++) {
        tpu_scaling s = tpu_scaling_of(k->end, section, lane);
        TPU_UNROLL(2) for (int32_t row = 0; row < k->height; row++) tpu_finish_element(k, s, out, a, b, row, lane);
    }
}

/* Finishes rows of TPU_PANEL sums, of 64 bits if `wide` and otherwise of 32. */
TPU_INLINE void tpu_finish_sums(const tpu_end *end, const tpu_operand *y, uint8_t *out, const uint8_t *sums, int32_t wide,
                                int32_t height, int32_t width, int32_t ragged, const uint8_t *section) {
    const tpu_operand none = {TPU_NONE, 0, 0, 0}, terms = {wide ? TPU_I64 : TPU_I32, TPU_PANEL * (4 << wide), 4 << wide, 0};
    const tpu_block block = {end, y, &terms, &none, height, width, ragged};
    tpu_finish_block(&block, out, sums, sums, section);
}

#endif
