/* SPDX-License-Identifier: Apache-2.0
   A strided copy by the processor, for ports and kernels alike. */
#include <string.h>

#include "tpu_port.h"

TPU_SHARED void tpu_copy_now(const tpu_copy *copy) {
    size_t index[TPU_MAX_RANK] = {0}, from = 0, to = 0;
    for (;;) {
        int axis = copy->rank - 1;
        memcpy(copy->target + to, copy->source + from, copy->bytes);
        for (; axis >= 0 && index[axis] + 1 == copy->shape[axis]; axis--) {
            from -= index[axis] * copy->source_strides[axis];
            to -= index[axis] * copy->target_strides[axis];
            index[axis] = 0;
        }
        if (axis < 0) return;
        index[axis]++;
        from += copy->source_strides[axis];
        to += copy->target_strides[axis];
    }
}
