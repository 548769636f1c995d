/* SPDX-License-Identifier: Apache-2.0
   The two functions that a port to real hardware provides. tpu_port.c has plain ones, which copy at once.
   A target with one RAM calls neither. */
#ifndef TPU_PORT_H
#define TPU_PORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Marks a function that every exported folder defines alike, so that the objects of two models link together. */
#if defined(__GNUC__) && !defined(_WIN32) && !defined(__CYGWIN__)
#define TPU_SHARED __attribute__((weak))
#else
#define TPU_SHARED
#endif

#define TPU_MAX_RANK 9
#define TPU_ALL_COPIES UINT32_MAX

/* For each index below `shape`, `bytes` contiguous bytes go from source + index . source_strides to
   target + index . target_strides. With rank 0 that is one block. Source and target never overlap. */
typedef struct {
    const unsigned char *source;
    unsigned char *target;
    size_t bytes;
    int rank;
    size_t shape[TPU_MAX_RANK];
    size_t source_strides[TPU_MAX_RANK];
    size_t target_strides[TPU_MAX_RANK];
} tpu_copy;

/* Queues a copy, and may return before it is done. `copy` is valid only during the call. An engine is the index of the
   copy's outer memory, and must finish its copies in order. Ids never fall among an engine's unfinished copies. */
void tpu_dma_start(int engine, uint32_t id, const tpu_copy *copy);

/* Returns once the engine has no unfinished copy whose id is `id` or less. */
void tpu_dma_wait(int engine, uint32_t id);

/* Makes a copy with the processor. A port can use it for shapes that its engines cannot take. */
void tpu_copy_now(const tpu_copy *copy);

#ifdef __cplusplus
}
#endif

#endif
