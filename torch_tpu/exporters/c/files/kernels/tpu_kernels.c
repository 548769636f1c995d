/* SPDX-License-Identifier: Apache-2.0
   The arithmetic that gains nothing from being inlined. The kernels themselves are in the tpu_*.h files. */
#include "tpu_port.h"
#include "tpu_runtime.h"

static int64_t round_once(int64_t total, int rshift, int rounding) {
    int64_t unit = (int64_t)1 << rshift, below = total >> rshift, twice_rest = 2 * (total & (unit - 1));
    int tie_goes_up = rounding == TPU_HALF_UP || (rounding == TPU_HALF_AWAY ? total > 0 : (below & 1) != 0);
    return below + (twice_rest > unit || (twice_rest == unit && tie_goes_up));
}

TPU_SHARED int64_t tpu_shift_round(int64_t total, int rshift, int rounding) {
    if (rounding != TPU_DOUBLE) return round_once(total, rshift, rounding);
    int first = tpu_min(rshift, 31);
    return round_once(round_once(total, first, TPU_HALF_UP), rshift - first, TPU_HALF_AWAY);
}

/* Rounded down, of a number below 2^62. */
TPU_SHARED int32_t tpu_square_root(int64_t square) {
    int32_t root = 0;
    for (int32_t bit = 1 << 30; bit > 0; bit >>= 1)
        if ((int64_t)(root + bit) * (root + bit) <= square) root += bit;
    return root;
}
