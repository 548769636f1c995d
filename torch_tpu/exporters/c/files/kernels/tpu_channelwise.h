/* SPDX-License-Identifier: Apache-2.0
   Windows in which each channel reads only itself: depthwise convolutions, averages and max-pools. */
#ifndef TPU_CHANNELWISE_H
#define TPU_CHANNELWISE_H

#include "tpu_finish.h"
#include "tpu_window.h"

/* A panel has TPU_PANEL weights for each tap, and then its section of the end. A byte of four-bit weights holds lane
   i, and above it lane i + 8. With no `weights`, all count as 1. `wide` sums have 64 bits. */
typedef struct {
    tpu_window window;
    tpu_operand out, a;
    tpu_end end;
    int32_t channels, weights, weight_bytes, wide;
} tpu_channelwise_layer;

#define TPU_PIXELS 8 /* whose narrow sums are finished together */
#define TPU_LANES (TPU_HELIUM ? 8 : 4)

TPU_INLINE const uint8_t *tpu_tap_weights(const tpu_channelwise_layer *d, const uint8_t *panel, int32_t lane, int32_t z,
                                          int32_t y, int32_t x) {
    const int32_t tap = (z * d->window.y.kernel + y) * d->window.x.kernel + x;
    if (d->weights == TPU_I4) return panel + (lane & 7) + tap * TPU_PANEL / 2;
    return d->weights ? panel + (lane + tap * TPU_PANEL) * tpu_itemsize(d->weights) : panel;
}

TPU_INLINE int32_t tpu_lane_weight(const tpu_channelwise_layer *d, const uint8_t *at, int32_t lane) {
    if (d->weights == TPU_I4) return (int8_t)(lane < 8 ? *at << 4 : *at) >> 4;
    return d->weights ? (int32_t)tpu_load(at, d->weights) : 1;
}

TPU_INLINE void tpu_sum_lane(const tpu_channelwise_layer *d, uint8_t *sums, uintptr_t corner, tpu_corner at,
                             const uint8_t *panel, int32_t lane) {
    int64_t wide = 0;
    int32_t narrow = 0;
    TPU_FOR_TAPS(&d->window, z, y, x) {
        if (!tpu_reads(&d->window, at, z, y, x)) continue;
        int64_t value = tpu_centred(&d->a, tpu_tap(&d->window, corner, z, y, x), 0, lane);
        int32_t weight = tpu_lane_weight(d, tpu_tap_weights(d, panel, lane, z, y, x), lane);
        if (d->wide) wide += value * weight;
        else narrow += (int32_t)value * weight;
    }
    tpu_store(sums + lane * (4 << d->wide), d->wide ? TPU_I64 : TPU_I32, d->wide ? wide : narrow);
}

#if TPU_HELIUM
TPU_INLINE void tpu_sum_lanes(const tpu_channelwise_layer *d, uint8_t *sums, uintptr_t corner, tpu_corner at,
                              const uint8_t *panel, int32_t lane) {
    int32x4_t even = vdupq_n_s32(0), odd = even;
    TPU_FOR_TAPS(&d->window, z, y, x) {
        if (!tpu_reads(&d->window, at, z, y, x)) continue;
        const uint8_t *in = tpu_tap(&d->window, corner + (uintptr_t)(lane * d->a.lane), z, y, x);
        int16x8_t values = d->a.dtype == TPU_U8 ? vreinterpretq_s16_u16(vldrbq_u16(in)) : vldrhq_s16((const void *)in);
        if (d->a.zero_point) values = vsubq_n_s16(values, (int16_t)d->a.zero_point);
        int16x8_t weights = vdupq_n_s16(1);
        if (d->weights) weights = vldrbq_s16((const int8_t *)tpu_tap_weights(d, panel, lane, z, y, x));
        if (d->weights == TPU_I4) weights = vshrq_n_s16(vshlq_r_s16(weights, lane < 8 ? 12 : 8), 12);
        even = vaddq_s32(even, vmullbq_int_s16(values, weights));
        odd = vaddq_s32(odd, vmulltq_int_s16(values, weights));
    }
    int32x4x2_t both = {{even, odd}};
    vst2q_s32((void *)(sums + 4 * lane), both);
}
#elif TPU_DSP
TPU_INLINE void tpu_sum_lanes(const tpu_channelwise_layer *d, uint8_t *sums, uintptr_t corner, tpu_corner at,
                              const uint8_t *panel, int32_t lane) {
    const uint32_t less_zero = (uint16_t)-d->a.zero_point * 0x00010001u, spare = d->weights == TPU_I4 ? 4 : 0;
    int32_t s0 = 0, s1 = 0, s2 = 0, s3 = 0;
    TPU_FOR_TAPS(&d->window, z, y, x) {
        if (!tpu_reads(&d->window, at, z, y, x)) continue;
        const uint8_t *in = tpu_tap(&d->window, corner + (uintptr_t)(lane * d->a.lane), z, y, x);
        uint32_t first = tpu_load_bytes(in), second = d->a.dtype == TPU_U8 ? 0 : tpu_load_bytes(in + 4);
        uint32_t bytes = d->weights ? tpu_load_bytes(tpu_tap_weights(d, panel, lane, z, y, x)) : 0;
        if (d->weights == TPU_I4) bytes = bytes << (lane < 8 ? 4 : 0) & 0xF0F0F0F0;
        uint32_t values = d->a.dtype == TPU_U8 ? tpu_add_even_bytes(less_zero, first) : tpu_low_halves(first, second);
        uint32_t weights = d->weights ? tpu_even_bytes(bytes) : 0x00010001;
        s0 = tpu_add_low_product(s0, values, weights), s2 = tpu_add_high_product(s2, values, weights);
        values = d->a.dtype == TPU_U8 ? tpu_add_odd_bytes(less_zero, first) : tpu_high_halves(first, second);
        weights = d->weights ? tpu_odd_bytes(bytes) : 0x00010001;
        s1 = tpu_add_low_product(s1, values, weights), s3 = tpu_add_high_product(s3, values, weights);
    }
    tpu_store_pair(sums + 4 * lane, (uint32_t)(s0 >> spare), (uint32_t)(s1 >> spare));
    tpu_store_pair(sums + 4 * lane + 8, (uint32_t)(s2 >> spare), (uint32_t)(s3 >> spare));
}
#endif

/* One pixel's sums in a panel's first `width` channels. */
TPU_INLINE void tpu_sum_pixel(const tpu_channelwise_layer *d, uint8_t *sums, const uint8_t *in, tpu_corner at,
                              const uint8_t *panel, int32_t width) {
    const uintptr_t corner = tpu_corner_address(&d->window, in, at);
    int32_t lane = 0;
#if TPU_HELIUM || TPU_DSP
    if (!d->wide && d->weights != TPU_I16 && (d->a.dtype == TPU_U8 || (d->a.dtype == TPU_I16 && !d->a.zero_point))) {
        for (; lane + TPU_LANES <= width; lane += TPU_LANES) tpu_sum_lanes(d, sums, corner, at, panel, lane);
        if (d->channels % TPU_LANES == 0) return;
    }
#endif
    for (; lane < width; lane++) tpu_sum_lane(d, sums, corner, at, panel, lane);
}

TPU_INLINE void tpu_channelwise(const tpu_channelwise_layer *d, uint8_t *out, const uint8_t *in, const uint8_t *panel) {
    const tpu_window *w = &d->window;
    const int32_t batch = tpu_min(TPU_PIXELS >> d->wide, w->x.outputs);
    uint64_t words[TPU_PIXELS * TPU_PANEL / 2];
    uint8_t *sums = (uint8_t *)words;
    for (int32_t channel = 0; channel < d->channels; channel += TPU_PANEL) {
        const int32_t width = d->channels % TPU_PANEL ? tpu_min(TPU_PANEL, d->channels - channel) : TPU_PANEL;
        TPU_FOR_LINES(w, z, y) for (int32_t x = 0; x < w->x.outputs; x += batch) {
            const int32_t pixels = w->x.outputs % batch ? tpu_min(batch, w->x.outputs - x) : batch;
            for (int32_t p = 0; p < pixels; p++)
                tpu_sum_pixel(d, sums + p * TPU_PANEL * (4 << d->wide), in + channel * d->a.lane,
                              tpu_corner_of(w, z, y, x + p), panel, width);
            tpu_finish_sums(&d->end, &d->out, out + tpu_output_offset(w, z, y, x) + channel * d->out.lane, sums, d->wide,
                            pixels, width, d->channels & 3, panel + d->weight_bytes);
        }
        panel += d->weight_bytes + d->end.section_bytes;
    }
}

/* A window of nothing but padding gives `least`. */
typedef struct {
    tpu_window window;
    tpu_operand out, a;
    int64_t least;
    int32_t channels;
} tpu_max_pool_layer;

/* Takes as many of a pixel's channels as the path has instructions for, and returns their number. */
TPU_INLINE int32_t tpu_max_lanes(const tpu_max_pool_layer *d, uint8_t *out, uintptr_t corner, tpu_corner at) {
    int32_t done = 0;
#if TPU_HELIUM
    const int32_t bytes = d->channels * d->a.lane;
    if (d->a.dtype != TPU_U8 && d->a.dtype != TPU_I16) return 0;
    for (; done < bytes; done += 16) {
        const mve_pred16_t used = vctp8q((uint32_t)(bytes - done));
        uint8x16_t most = vdupq_n_u8((uint8_t)d->least);
        if (d->a.dtype == TPU_I16) most = vreinterpretq_u8_s16(vdupq_n_s16((int16_t)d->least));
        TPU_FOR_TAPS(&d->window, z, y, x) {
            if (!tpu_reads(&d->window, at, z, y, x)) continue;
            const uint8_t *in = tpu_tap(&d->window, corner + (uintptr_t)done, z, y, x);
            uint8x16_t seen = bytes & 15 ? vldrbq_z_u8(in, used) : vldrbq_u8(in);
            if (d->a.dtype == TPU_U8) most = vmaxq_u8(most, seen);
            else most = vreinterpretq_u8_s16(vmaxq_s16(vreinterpretq_s16_u8(most), vreinterpretq_s16_u8(seen)));
        }
        if (bytes & 15) TPU_PARTLY(out, vstrbq_p_u8(out + done, most, used));
        else vstrbq_u8(out + done, most);
    }
    done = d->channels;
#elif TPU_DSP
    for (; d->a.dtype == TPU_U8 && done + 4 <= d->channels; done += 4) {
        uint32_t most = (uint32_t)d->least * 0x01010101;
        TPU_FOR_TAPS(&d->window, z, y, x) if (tpu_reads(&d->window, at, z, y, x))
            most += tpu_excess_bytes(tpu_load_bytes(tpu_tap(&d->window, corner + (uintptr_t)done, z, y, x)), most);
        tpu_store_bytes(out + done, most);
    }
#else
    (void)d, (void)out, (void)corner, (void)at;
#endif
    return done;
}

TPU_INLINE int64_t tpu_max_lane(const tpu_max_pool_layer *d, uintptr_t corner, tpu_corner at, int32_t lane) {
    int64_t wide = d->least;
    int32_t narrow = (int32_t)d->least;
    TPU_FOR_TAPS(&d->window, z, y, x) {
        if (!tpu_reads(&d->window, at, z, y, x)) continue;
        int64_t seen = tpu_get(&d->a, tpu_tap(&d->window, corner, z, y, x), 0, lane);
        wide = seen > wide ? seen : wide, narrow = tpu_max(narrow, (int32_t)seen);
    }
    return d->a.dtype == TPU_I64 ? wide : narrow;
}

TPU_INLINE void tpu_max_pool(const tpu_max_pool_layer *d, uint8_t *out, const uint8_t *in) {
    const tpu_window *w = &d->window;
    TPU_FOR_LINES(w, z, y) for (int32_t x = 0; x < w->x.outputs; x++) {
        const tpu_corner at = tpu_corner_of(w, z, y, x);
        const uintptr_t corner = tpu_corner_address(w, in, at);
        uint8_t *pixel = out + tpu_output_offset(w, z, y, x);
        for (int32_t lane = tpu_max_lanes(d, pixel, corner, at); lane < d->channels; lane++)
            tpu_put(&d->out, pixel, 0, lane, tpu_max_lane(d, corner, at, lane));
    }
}

#endif
