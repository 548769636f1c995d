/* SPDX-License-Identifier: Apache-2.0
   Convolutions and linear layers, two pixels at a time. A window too long for the stage is taken in pieces. */
#ifndef TPU_CONV_H
#define TPU_CONV_H

#include "tpu_dot.h"
#include "tpu_finish.h"
#include "tpu_window.h"

/* A panel serves end.lanes channels: a row of weights for each, and then their section of the end. The end's offsets
   make up for the input's zero point, which is also what padding holds. `wide` sums have 64 bits. */
typedef struct {
    tpu_window window;
    tpu_operand out, a;
    tpu_end end;
    int32_t inputs, channels, weights, row_bytes, weight_bytes, wide;
} tpu_conv_layer;

TPU_INLINE int32_t tpu_depth(const tpu_conv_layer *d) {
    return d->window.z.kernel * d->window.y.kernel * d->window.x.kernel * d->inputs;
}

TPU_INLINE tpu_factors tpu_factors_of(const tpu_conv_layer *d) {
    tpu_factors f = {d->a.dtype, d->weights};
    return f;
}

/* How many inputs are staged at a time. */
TPU_INLINE int32_t tpu_piece(const tpu_conv_layer *d) {
    int32_t room = TPU_STAGE_BYTES / tpu_staged_size(tpu_factors_of(d)), pieces = (tpu_depth(d) + room - 1) / room;
    return tpu_round_up((tpu_depth(d) + pieces - 1) / pieces, tpu_step(tpu_factors_of(d)));
}

TPU_INLINE void tpu_fill(uint8_t *to, int32_t dtype, int32_t value, int32_t count) {
    const int32_t bytes = count * tpu_itemsize(dtype);
    const uint32_t pattern = dtype == TPU_U8 ? (uint32_t)value * 0x01010101 : (uint16_t)value * 0x00010001u;
    int32_t at = 0;
#if TPU_HELIUM
    for (; at < (bytes & ~15); at += 16) vstrbq_u8(to + at, vreinterpretq_u8_u32(vdupq_n_u32(pattern)));
#endif
#if TPU_HELIUM || TPU_DSP
    for (; at < (bytes & ~3); at += 4) {
        const uint32_t word = tpu_opaque(pattern);
        TPU_BYTES(to + at, &word, 4);
    }
#endif
    for (; at < bytes; at += tpu_itemsize(dtype)) tpu_store(to + at, dtype, pattern);
}

/* Of `length` inputs from place `k` in the window, brings those in the piece to `raw`, or padding for them. */
TPU_INLINE void tpu_fetch(const tpu_conv_layer *d, uint8_t *raw, int32_t start, int32_t count, int32_t k, int32_t length,
                          int is_input, const uint8_t *from) {
    const int32_t size = tpu_itemsize(d->a.dtype);
    int32_t skipped = 0;
    if (tpu_piece(d) < tpu_depth(d)) {
        skipped = tpu_max(start - k, 0);
        length = tpu_min(length, start + count - k) - skipped;
        if (length <= 0) return;
    }
    if (is_input) tpu_move(raw + (k + skipped - start) * size, from + skipped * size, length * size);
    else tpu_fill(raw + (k + skipped - start) * size, d->a.dtype, (int32_t)d->a.zero_point, length);
}

TPU_INLINE void tpu_fetch_window(const tpu_conv_layer *d, uint8_t *raw, uintptr_t corner, tpu_corner at, int32_t start,
                                 int32_t count) {
    const tpu_window *w = &d->window;
    const int32_t taps = w->x.kernel, joined = taps == 1 || w->x.dilation * w->x.in_step == d->inputs * d->a.lane;
    const int32_t line = taps * d->inputs, lines = w->z.kernel * w->y.kernel;
    if (joined && tpu_reads(w, at, 0, 0, 0) && tpu_reads(w, at, w->z.kernel - 1, w->y.kernel - 1, taps - 1)) {
        TPU_UNROLL(3) for (int32_t i = 0; i < lines; i++)
            tpu_fetch(d, raw, start, count, i * line, line, 1, tpu_tap(w, corner, i / w->y.kernel, i % w->y.kernel, 0));
        return;
    }
    for (int32_t z = 0, k = 0; z < w->z.kernel; z++)
        for (int32_t y = 0; y < w->y.kernel; y++, k += line) {
            if (joined && tpu_reads(w, at, z, y, 0) && tpu_reads_axis(&w->x, at.x, taps - 1)) {
                tpu_fetch(d, raw, start, count, k, line, 1, tpu_tap(w, corner, z, y, 0));
                continue;
            }
            for (int32_t x = 0; x < taps; x++)
                tpu_fetch(d, raw, start, count, k + x * d->inputs, d->inputs, tpu_reads(w, at, z, y, x),
                          tpu_tap(w, corner, z, y, x));
        }
}

/* Stages `count` inputs of a window, from place `start`. */
TPU_INLINE void tpu_stage_window(const tpu_conv_layer *d, uint8_t *stage, const uint8_t *in, tpu_corner at, int32_t start,
                                 int32_t count) {
    const tpu_factors f = tpu_factors_of(d);
    const int32_t size = tpu_itemsize(f.inputs), ragged = tpu_depth(d) % tpu_step(f);
    const int32_t whole = ragged ? tpu_round_up(count, tpu_step(f)) : count;
    const uintptr_t corner = tpu_corner_address(&d->window, in, at);
    uint8_t *raw = stage + (tpu_staged_size(f) > size ? TPU_STAGE_BYTES / 2 : 0);
    const uint8_t *source = raw;
    if (tpu_depth(d) == d->inputs && !ragged && tpu_reads(&d->window, at, 0, 0, 0)) {
        source = (const uint8_t *)corner + start * size;
    } else {
        if (ragged) tpu_fill(raw + (whole - tpu_step(f)) * size, f.inputs, f.inputs == TPU_U8 ? 128 : 0, tpu_step(f));
        tpu_fetch_window(d, raw, corner, at, start, count);
    }
    tpu_stage(f, stage, source, whole);
}

TPU_INLINE void tpu_add_sum(const tpu_conv_layer *d, uint8_t *sums, int32_t index, int32_t start, int64_t sum) {
    const int32_t dtype = d->wide ? TPU_I64 : TPU_I32;
    uint8_t *at = sums + index * tpu_itemsize(dtype);
    tpu_store(at, dtype, tpu_piece(d) < tpu_depth(d) && start ? tpu_load(at, dtype) + sum : sum);
}

/* Adds the staged piece's products to the sums of one panel's first `width` channels. */
TPU_INLINE void tpu_conv_panel(const tpu_conv_layer *d, int32_t pixels, uint8_t *sums, const uint8_t *stage,
                               const uint8_t *panel, int32_t width, int32_t start, int32_t count) {
    const tpu_factors f = tpu_factors_of(d);
    const uint8_t *row = panel + (f.weights == TPU_I4 ? start / 2 : start * tpu_itemsize(f.weights));
    if (d->wide && f.weights == TPU_I16) {
        for (int32_t lane = 0; lane < width; lane++, row += d->row_bytes)
            for (int32_t p = 0; p < pixels; p++)
                tpu_add_sum(d, sums, p * TPU_PANEL + lane, start, tpu_wide_dot(f, stage + p * TPU_STAGE_BYTES, row, count));
        return;
    }
    for (int32_t lane = 0; lane < width; lane += 2, row += 2 * d->row_bytes) {
        const int alone = (d->channels | d->end.lanes) & 1 && lane + 1 == width;
        const tpu_sums s = tpu_dot(f, pixels, stage, row, row + (alone ? 0 : d->row_bytes), count);
        tpu_add_sum(d, sums, lane, start, s.a0), tpu_add_sum(d, sums, lane + 1, start, s.a1);
        if (pixels == 1) continue;
        tpu_add_sum(d, sums, TPU_PANEL + lane, start, s.b0), tpu_add_sum(d, sums, TPU_PANEL + lane + 1, start, s.b1);
    }
}

#define TPU_SUM_BYTES (4 * TPU_PANEL * 4)

TPU_INLINE int32_t tpu_panel_width(const tpu_conv_layer *d, int32_t channel) {
    return d->channels % d->end.lanes ? tpu_min(d->end.lanes, d->channels - channel) : d->end.lanes;
}

/* Every channel of `pixels` neighbours. Pieces are staged again for each batch of panels whose sums there is room for. */
TPU_INLINE void tpu_conv_pixels(const tpu_conv_layer *d, int32_t pixels, uint8_t *out, const uint8_t *in, tpu_corner at,
                                const uint8_t *panels, uint8_t *stage, uint8_t *sums) {
    const int32_t depth = tpu_depth(d), piece = tpu_piece(d), lanes = d->end.lanes;
    const int32_t panel_bytes = d->weight_bytes + d->end.section_bytes, sum_bytes = pixels * TPU_PANEL * (4 << d->wide);
    const int32_t batch = piece < depth ? TPU_SUM_BYTES / sum_bytes : 1, ragged = (d->channels | lanes) & 3;
    for (int32_t channel = 0; channel < d->channels; channel += batch * lanes, panels += batch * panel_bytes) {
        const int32_t used = batch > 1 ? tpu_min(batch, (d->channels - channel + lanes - 1) / lanes) : 1;
        for (int32_t start = 0; start < depth; start += piece) {
            const int32_t count = depth % piece ? tpu_min(piece, depth - start) : piece;
            for (int32_t p = 0; p < pixels && (channel == 0 || piece < depth); p++) {
                const tpu_corner own = {at.z, at.y, at.x + p * d->window.x.stride};
                tpu_stage_window(d, stage + p * TPU_STAGE_BYTES, in, own, start, count);
            }
            for (int32_t i = 0; i < used; i++)
                tpu_conv_panel(d, pixels, sums + i * sum_bytes, stage, panels + i * panel_bytes,
                               tpu_panel_width(d, channel + i * lanes), start, count);
        }
        for (int32_t i = 0; i < used; i++)
            tpu_finish_sums(&d->end, &d->out, out + (channel + i * lanes) * d->out.lane, sums + i * sum_bytes, d->wide,
                            pixels, tpu_panel_width(d, channel + i * lanes), ragged,
                            panels + i * panel_bytes + d->weight_bytes);
    }
}

/* In a line of odd length, the last pair overlaps the one before. */
TPU_INLINE void tpu_conv(const tpu_conv_layer *d, uint8_t *out, const uint8_t *in, const uint8_t *panels) {
    const tpu_window *w = &d->window;
    const int32_t pixels = w->x.outputs > 1 ? 2 : 1;
    uint64_t stage[2 * TPU_STAGE_BYTES / 8], sums[TPU_SUM_BYTES / 8];
    TPU_FOR_LINES(w, z, y) for (int32_t next = 0; next < w->x.outputs; next += pixels) {
        const int32_t x = w->x.outputs % pixels ? tpu_min(next, w->x.outputs - pixels) : next;
        tpu_conv_pixels(d, pixels, out + tpu_output_offset(w, z, y, x), in, tpu_corner_of(w, z, y, x), panels,
                        (uint8_t *)stage, (uint8_t *)sums);
    }
}

#endif
