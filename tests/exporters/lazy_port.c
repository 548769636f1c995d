/* A port that makes each copy as late as the hooks allow, so that a missing wait gives a wrong answer. */
#include <stdlib.h>

#include "tpu_port.h"

#define CAPACITY 4096

static struct { tpu_copy copy; uint32_t id; } queues[4][CAPACITY];
static size_t started[4], finished[4];

void tpu_dma_start(int engine, uint32_t id, const tpu_copy *copy) {
    if (started[engine] > finished[engine] && queues[engine][(started[engine] - 1) % CAPACITY].id > id) abort();
    if (started[engine] - finished[engine] == CAPACITY) tpu_copy_now(&queues[engine][finished[engine]++ % CAPACITY].copy);
    queues[engine][started[engine] % CAPACITY].copy = *copy;
    queues[engine][started[engine]++ % CAPACITY].id = id;
}

void tpu_dma_wait(int engine, uint32_t id) {
    while (finished[engine] < started[engine] && queues[engine][finished[engine] % CAPACITY].id <= id)
        tpu_copy_now(&queues[engine][finished[engine]++ % CAPACITY].copy);
}
