/* SPDX-License-Identifier: Apache-2.0
   The geometry of a sliding window. There are always three axes: one that a layer lacks has one output and one tap. */
#ifndef TPU_WINDOW_H
#define TPU_WINDOW_H

#include "tpu_runtime.h"

/* Tap t of output o reads position first + o * stride + t * dilation, which is padding unless it is below `size`.
   The steps are in bytes. */
typedef struct {
    int32_t outputs, kernel, stride, dilation, first, size, in_step, out_step;
} tpu_axis;

typedef struct {
    tpu_axis z, y, x;
} tpu_window;

/* The positions that one output's first tap reads. */
typedef struct {
    int32_t z, y, x;
} tpu_corner;

#define TPU_FOR_LINES(window, at_z, at_y) \
    for (int32_t at_z = 0; at_z < (window)->z.outputs; at_z++) \
        for (int32_t at_y = 0; at_y < (window)->y.outputs; at_y++)

#define TPU_FOR_TAPS(window, tap_z, tap_y, tap_x) \
    for (int32_t tap_z = 0; tap_z < (window)->z.kernel; tap_z++) \
        TPU_UNROLL(3) for (int32_t tap_y = 0; tap_y < (window)->y.kernel; tap_y++) \
            TPU_UNROLL(3) for (int32_t tap_x = 0; tap_x < (window)->x.kernel; tap_x++)

TPU_INLINE tpu_corner tpu_corner_of(const tpu_window *w, int32_t z, int32_t y, int32_t x) {
    tpu_corner corner = {w->z.first + z * w->z.stride, w->y.first + y * w->y.stride, w->x.first + x * w->x.stride};
    return corner;
}

TPU_INLINE int32_t tpu_output_offset(const tpu_window *w, int32_t z, int32_t y, int32_t x) {
    return z * w->z.out_step + y * w->y.out_step + x * w->x.out_step;
}

/* The constant tests come first, so that a tap which cannot reach the padding costs nothing. */
TPU_INLINE int tpu_reads_axis(const tpu_axis *axis, int32_t start, int32_t tap) {
    int32_t last = axis->first + (axis->outputs - 1) * axis->stride, reach = tap * axis->dilation;
    int32_t end = last + (axis->kernel - 1) * axis->dilation;
    return (axis->first >= 0 || axis->first + reach >= 0 || start >= -reach) &&
           (end < axis->size || last + reach < axis->size || start < axis->size - reach);
}

/* Whether a tap falls on the input. */
TPU_INLINE int tpu_reads(const tpu_window *w, tpu_corner at, int32_t z, int32_t y, int32_t x) {
    return tpu_reads_axis(&w->z, at.z, z) && tpu_reads_axis(&w->y, at.y, y) && tpu_reads_axis(&w->x, at.x, x);
}

/* A corner may lie outside the input, where no pointer may point, so its address is a number. */
TPU_INLINE uintptr_t tpu_corner_address(const tpu_window *w, const uint8_t *in, tpu_corner at) {
    return (uintptr_t)in + (uintptr_t)at.z * (uintptr_t)w->z.in_step + (uintptr_t)at.y * (uintptr_t)w->y.in_step +
           (uintptr_t)at.x * (uintptr_t)w->x.in_step;
}

/* Only a tap that falls on the input may be read. */
TPU_INLINE const uint8_t *tpu_tap(const tpu_window *w, uintptr_t corner, int32_t z, int32_t y, int32_t x) {
    tpu_corner reach = {z * w->z.dilation, y * w->y.dilation, x * w->x.dilation};
    return (const uint8_t *)tpu_corner_address(w, (const uint8_t *)corner, reach);
}

#endif
