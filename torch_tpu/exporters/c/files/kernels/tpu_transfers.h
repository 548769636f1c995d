/* SPDX-License-Identifier: Apache-2.0
   Copies, gathers and scatters, by the processor or through the port. */
#ifndef TPU_TRANSFERS_H
#define TPU_TRANSFERS_H

#include "tpu_port.h"
#include "tpu_runtime.h"

#define TPU_PROCESSOR (-1) /* in place of an engine */

/* A copy by the processor. Each element is `bytes` long. */
typedef struct {
    tpu_rows rows;
    int32_t bytes;
} tpu_blocks_layer;

TPU_INLINE void tpu_blocks(const tpu_blocks_layer *d, uint8_t *out, const uint8_t *a) {
    const tpu_rows *r = &d->rows;
    TPU_FOR_EACH(*r, row, lane) {
        uint8_t *to = out + row * r->out.row + lane * r->out.lane;
        const uint8_t *from = a + row * r->a.row + lane * r->a.lane;
        if (d->bytes <= 4) TPU_BYTES(to, from, (size_t)d->bytes);
        else tpu_move(to, from, d->bytes);
    }
}

/* A `tpu_copy` without its two ends. */
typedef struct {
    int32_t engine, bytes, rank, shape[TPU_MAX_RANK], source_strides[TPU_MAX_RANK], target_strides[TPU_MAX_RANK];
} tpu_dma_layer;

TPU_INLINE void tpu_dma(const tpu_dma_layer *d, uint8_t *target, const uint8_t *source, uint32_t id) {
    if (d->engine == TPU_PROCESSOR && d->rank == 0) {
        tpu_move(target, source, d->bytes);
        return;
    }
    tpu_copy copy = {source, target, (size_t)d->bytes, d->rank, {0}, {0}, {0}};
    TPU_UNROLL(9) for (int axis = 0; axis < d->rank; axis++) {
        copy.shape[axis] = (size_t)d->shape[axis];
        copy.source_strides[axis] = (size_t)d->source_strides[axis];
        copy.target_strides[axis] = (size_t)d->target_strides[axis];
    }
    if (d->engine == TPU_PROCESSOR) tpu_copy_now(&copy);
    else tpu_dma_start(d->engine, id, &copy);
}

/* Makes `copy` for each of `count` indices below `limit`. An index picks the source of a gather, and the target of a
   scatter; the other end moves along with the indices. Nothing is copied if one is out of range. */
typedef struct {
    tpu_dma_layer copy;
    int32_t scatters, count, limit, index_stride, picked_stride, other_stride;
} tpu_indexed_layer;

TPU_INLINE int tpu_indexed(const tpu_indexed_layer *d, uint8_t *target, const uint8_t *source, const uint8_t *indices,
                           uint32_t id) {
    for (int32_t i = 0; i < d->count; i++)
        if ((uint32_t)tpu_word(indices + i * d->index_stride, 0) >= (uint32_t)d->limit) return TPU_BAD_INDEX;
    for (int32_t i = 0; i < d->count; i++) {
        const int32_t picked = tpu_word(indices + i * d->index_stride, 0) * d->picked_stride, other = i * d->other_stride;
        tpu_dma(&d->copy, target + (d->scatters ? picked : other), source + (d->scatters ? other : picked), id);
    }
    return TPU_OK;
}

#endif
