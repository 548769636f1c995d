/* SPDX-License-Identifier: Apache-2.0
   DMA by the processor. Replace this file to use a real DMA engine. */
#include "tpu_port.h"

TPU_SHARED void tpu_dma_start(int engine, uint32_t id, const tpu_copy *copy) {
    (void)engine;
    (void)id;
    tpu_copy_now(copy);
}

TPU_SHARED void tpu_dma_wait(int engine, uint32_t id) {
    (void)engine;
    (void)id;
}
