/* Decodes the commands and runs them, and moves inputs and outputs between the caller and the outermost memory. */
#include "tpu_runtime.h"

enum { DMA = 1, GATHER_ROWS, COMPUTE, REPEAT };

/* Words are stored seven bits to a byte, lowest first, with the sign in the lowest bit. */
static int64_t read_word(const unsigned char **cursor) {
    uint64_t bits = 0;
    for (int shift = 0;; shift += 7) {
        unsigned char byte = *(*cursor)++;
        bits |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) return bits & 1 ? -(int64_t)(bits >> 1) - 1 : (int64_t)(bits >> 1);
    }
}

/* No command writes a constant, so the pointer may lose its const. */
static unsigned char *locate(const tpu_program *program, int memory, size_t address) {
    if (memory > 0) return program->memories[memory] + address;
    if (address < program->constant_bytes) return (unsigned char *)(uintptr_t)(program->constants + address);
    return program->memories[0] + (address - program->arena_start);
}

static void read_view(const tpu_program *program, const unsigned char **cursor, int64_t round, tpu_view *view) {
    view->memory = (int)read_word(cursor);
    int64_t offset = read_word(cursor);
    view->itemsize = (int)read_word(cursor);
    view->data = locate(program, view->memory, (size_t)(offset + round * read_word(cursor)));
    view->rank = (int)read_word(cursor);
    for (int axis = 0; axis < view->rank; axis++) view->shape[axis] = (int32_t)read_word(cursor);
    for (int axis = 0; axis < view->rank; axis++) {
        size_t stride = (size_t)read_word(cursor);
        view->strides[axis] = view->shape[axis] > 1 ? stride : 0;
    }
}

void tpu_copy_now(const tpu_copy *copy) {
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

/* Trailing axes that are contiguous at both ends become one block. */
static void start_copy(int engine, uint32_t id, const tpu_view *source, const tpu_view *target) {
    tpu_copy copy = {source->data, target->data, (size_t)source->itemsize, source->rank, {0}, {0}, {0}};
    for (; copy.rank > 0; copy.rank--) {
        int axis = copy.rank - 1;
        int contiguous = source->strides[axis] == copy.bytes && target->strides[axis] == copy.bytes;
        if (source->shape[axis] > 1 && !contiguous) break;
        copy.bytes *= (size_t)source->shape[axis];
    }
    for (int axis = 0; axis < copy.rank; axis++) {
        copy.shape[axis] = (size_t)source->shape[axis];
        copy.source_strides[axis] = source->strides[axis];
        copy.target_strides[axis] = target->strides[axis];
    }
    tpu_dma_start(engine, id, &copy);
}

/* The processor reads the indices, so the engine's earlier copies, which may bring them, must finish first. */
static int gather_rows(int engine, uint32_t id, const tpu_view *table, const tpu_view *indices, const tpu_view *out) {
    int32_t index[TPU_MAX_RANK] = {0};
    tpu_view source = {NULL, table->memory, 1, table->itemsize, {table->shape[1]}, {table->strides[1]}};
    tpu_view target = {NULL, out->memory, 1, out->itemsize, {table->shape[1]}, {out->strides[indices->rank]}};
    tpu_dma_wait(engine, TPU_ALL_COPIES);
    do {
        int64_t row = tpu_load(tpu_element(indices, index, indices->rank), TPU_I32);
        if (row < 0 || row >= table->shape[0]) return TPU_BAD_INDEX;
        source.data = table->data + (size_t)row * table->strides[0];
        target.data = tpu_element(out, index, indices->rank);
        start_copy(engine, id, &source, &target);
    } while (tpu_advance(index, indices->shape, indices->rank));
    return TPU_OK;
}

static void drain(const tpu_program *program) {
    for (int engine = 0; engine < program->memory_count; engine++) tpu_dma_wait(engine, TPU_ALL_COPIES);
}

/* Runs commands `id` to `end` - 1, and leaves the cursor after them. */
static int run(const tpu_program *program, const unsigned char **cursor, uint32_t id, uint32_t end, int64_t round) {
    int status = TPU_OK;
    for (; id < end && status == TPU_OK; id++) {
        tpu_tile tile;
        int opcode = (int)read_word(cursor), engine = program->engines[id];
        read_word(cursor); /* the command's length */
        tile.op = &program->ops[read_word(cursor)];
        for (int64_t waits = read_word(cursor); waits > 0; waits--) {
            uint32_t earlier = (uint32_t)read_word(cursor);
            if (program->engines[earlier] < program->memory_count) tpu_dma_wait(program->engines[earlier], earlier);
        }
        if (opcode == REPEAT) {
            int64_t rounds = read_word(cursor);
            uint32_t length = (uint32_t)read_word(cursor);
            const unsigned char *body = *cursor;
            drain(program);
            for (int64_t turn = 0; turn < rounds && status == TPU_OK; turn++) {
                *cursor = body;
                status = run(program, cursor, id + 1, id + 1 + length, turn);
            }
            id += length;
            continue;
        }
        tile.inputs = opcode == DMA ? 1 : 2;
        if (opcode == COMPUTE) {
            tile.arguments = program->arguments + tile.op->arguments;
            tile.parameters = locate(program, program->memory_count - 1, (size_t)read_word(cursor));
            int rank = (int)read_word(cursor);
            for (int axis = 0; axis < rank; axis++) tile.origin[axis] = (int32_t)read_word(cursor);
            tile.inputs = (int)read_word(cursor);
        }
        for (int i = 0; i < tile.inputs; i++) read_view(program, cursor, round, &tile.in[i]);
        read_view(program, cursor, round, &tile.out);
        if (opcode == COMPUTE) tpu_compute(&tile);
        else if (opcode == DMA) start_copy(engine, id, &tile.in[0], &tile.out);
        else status = gather_rows(engine, id, &tile.in[0], &tile.in[1], &tile.out);
    }
    drain(program);
    return status;
}

int tpu_execute(const tpu_program *program) {
    const unsigned char *cursor = program->commands;
    return run(program, &cursor, 0, program->command_count, 0);
}

static size_t user_offset(const tpu_tensor *tensor, const int32_t *strides, const int32_t *index) {
    size_t elements = 0;
    for (int axis = 0; axis < tensor->rank; axis++) elements += (size_t)index[axis] * (size_t)strides[axis];
    return elements * tpu_itemsize(tensor->user_dtype);
}

#if TPU_USES_FLOAT
static float scale_at(const tpu_tensor *tensor, const int32_t *arguments, const int32_t *index) {
    return tpu_float(arguments[2 * tensor->rank + (tensor->scales > 1 ? index[tensor->rank - 1] : 0)]);
}
#endif

int tpu_upload(const tpu_program *program, const tpu_tensor *tensor, const void *user) {
    const int32_t *shape = program->arguments + tensor->arguments;
    unsigned char *at = locate(program, 0, tensor->address);
    int32_t index[TPU_MAX_RANK] = {0};
    do {
        const unsigned char *from = (const unsigned char *)user + user_offset(tensor, shape + tensor->rank, index);
        int64_t value = tpu_load(from, tensor->user_dtype);
#if TPU_USES_FLOAT
        if (tensor->user_dtype == TPU_F32 && tensor->dtype != TPU_F32) {
            float real = tpu_float(value);
            if (real != real) return TPU_BAD_INPUT;
            value = tpu_quantise(real, scale_at(tensor, shape, index), tensor->zero_point, tensor->low, tensor->high);
        }
#endif
        if (tensor->dtype != TPU_F32 && (value < tensor->low || value > tensor->high)) return TPU_BAD_INPUT;
        tpu_store(at, tensor->dtype, value);
        at += tpu_itemsize(tensor->dtype);
    } while (tpu_advance(index, shape, tensor->rank));
    return TPU_OK;
}

void tpu_download(const tpu_program *program, const tpu_tensor *tensor, void *user) {
    const int32_t *shape = program->arguments + tensor->arguments;
    const unsigned char *at = locate(program, 0, tensor->address);
    int32_t index[TPU_MAX_RANK] = {0};
    do {
        int64_t value = tpu_load(at, tensor->dtype);
#if TPU_USES_FLOAT
        if (tensor->user_dtype == TPU_F32 && tensor->dtype != TPU_F32)
            value = tpu_bits((float)(value - tensor->zero_point) * scale_at(tensor, shape, index));
#endif
        if (tensor->user_dtype == TPU_BOOL) value = value != 0;
        tpu_store((unsigned char *)user + user_offset(tensor, shape + tensor->rank, index), tensor->user_dtype, value);
        at += tpu_itemsize(tensor->dtype);
    } while (tpu_advance(index, shape, tensor->rank));
}
