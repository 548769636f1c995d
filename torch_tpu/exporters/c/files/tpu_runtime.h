/* The tables that describe a program, and the functions that run them. Applications need only model.h. */
#ifndef TPU_RUNTIME_H
#define TPU_RUNTIME_H

#include <string.h>

#include "model.h"
#include "tpu_port.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The constants are little-endian."
#endif

#define TPU_MAX_MEMORIES 4
#define TPU_PANEL 16

enum { TPU_U8, TPU_I8, TPU_I16, TPU_I32, TPU_I64, TPU_F32, TPU_I4, TPU_BOOL };
enum { TPU_HALF_UP, TPU_HALF_AWAY, TPU_HALF_EVEN, TPU_DOUBLE };
enum { TPU_NONE, TPU_SUM, TPU_MAX, TPU_MIN, TPU_ARGMAX, TPU_ARGMIN, TPU_EQ, TPU_NE, TPU_LT, TPU_LE, TPU_CENTRE };
enum {
    TPU_MOVE, TPU_CONV, TPU_POOL, TPU_MATMUL, TPU_REDUCE, TPU_RESAMPLE, TPU_WEIGHTED_SUM, TPU_MUL, TPU_DIV,
    TPU_PAIRWISE, TPU_SELECT, TPU_LOOKUP, TPU_SOFTMAX, TPU_NORM, TPU_CONVERT
};
enum { TPU_OUT = 3 }; /* the output's place in an op's arrays, after up to three inputs */

/* `multiplier`, `offset` and `rshift` count where `per_channel` is 0; otherwise they come with the parameters. */
typedef struct {
    int64_t offset, low, high; /* the clamp of a float output holds the floats' bits */
    int64_t eps;
    int32_t multiplier[2];
    int32_t zero_point[4];
    uint32_t arguments; /* where its own start in the program's; each kernel says what they are */
    uint8_t kind, mode, terms, rounding, per_channel;
    int8_t rshift;
    uint8_t dtype[4];
} tpu_op;

/* An input or output. Its arguments are the device's shape, the user's strides in elements, and the scales' bits. */
typedef struct {
    int64_t low, high, zero_point;
    uint32_t address, arguments, scales;
    uint8_t rank, dtype, user_dtype;
} tpu_tensor;

/* Addresses below `constant_bytes` in the outermost memory are the constants. `memories[0]` starts at `arena_start`. */
typedef struct {
    const unsigned char *commands, *engines, *constants;
    uint32_t command_count;
    const tpu_op *ops;
    const int32_t *arguments;
    size_t constant_bytes, arena_start;
    int memory_count;
    unsigned char *memories[TPU_MAX_MEMORIES];
} tpu_program;

/* An axis of size 1 has stride 0, which is all that broadcasting needs. */
typedef struct {
    unsigned char *data;
    int memory, rank, itemsize;
    int32_t shape[TPU_MAX_RANK];
    size_t strides[TPU_MAX_RANK];
} tpu_view;

typedef struct {
    const tpu_op *op;
    const int32_t *arguments;
    const unsigned char *parameters;
    int inputs;
    int32_t origin[TPU_MAX_RANK];
    tpu_view in[3], out;
} tpu_tile;

int tpu_upload(const tpu_program *program, const tpu_tensor *tensor, const void *user);
int tpu_execute(const tpu_program *program);
void tpu_download(const tpu_program *program, const tpu_tensor *tensor, void *user);
void tpu_compute(const tpu_tile *tile);

static inline int64_t tpu_load(const unsigned char *at, int dtype) {
    int16_t i16;
    int32_t i32;
    int64_t i64;
    switch (dtype) {
    case TPU_I8: return *(const signed char *)at;
    case TPU_I16: memcpy(&i16, at, 2); return i16;
    case TPU_I32: case TPU_F32: memcpy(&i32, at, 4); return i32;
    case TPU_I64: memcpy(&i64, at, 8); return i64;
    default: return *at;
    }
}

static inline size_t tpu_itemsize(int dtype) {
    return dtype == TPU_I64 ? 8 : dtype == TPU_I32 || dtype == TPU_F32 ? 4 : dtype == TPU_I16 ? 2 : 1;
}

/* A float is loaded and stored as its bits. */
static inline void tpu_store(unsigned char *at, int dtype, int64_t value) {
    switch (tpu_itemsize(dtype)) {
    case 1: *at = (unsigned char)value; break;
    case 2: memcpy(at, &value, 2); break;
    case 4: memcpy(at, &value, 4); break;
    default: memcpy(at, &value, 8);
    }
}

static inline int64_t tpu_clamp(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
}

/* Steps the first `axes` entries of an index, last fastest. Returns 0 once it has wrapped round to zero. */
static inline int tpu_advance(int32_t *index, const int32_t *shape, int axes) {
    while (axes-- > 0) {
        if (++index[axes] < shape[axes]) return 1;
        index[axes] = 0;
    }
    return 0;
}

static inline unsigned char *tpu_element(const tpu_view *view, const int32_t *index, int axes) {
    unsigned char *at = view->data;
    for (int axis = 0; axis < axes; axis++) at += (size_t)index[axis] * view->strides[axis];
    return at;
}

#if TPU_USES_FLOAT
static inline float tpu_float(int64_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline int64_t tpu_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

/* Rounds half to even without the maths library. NaN gives the zero point. */
static inline int64_t tpu_quantise(float real, float scale, int64_t zero_point, int64_t low, int64_t high) {
    float steps = real / scale;
    if (steps != steps) return tpu_clamp(zero_point, low, high);
    if (steps > 4e18f || steps < -4e18f) return steps > 0 ? high : low;
    int64_t whole = (int64_t)steps;
    float rest = steps - (float)whole;
    if (rest > 0.5f || (rest == 0.5f && (whole & 1))) whole++;
    if (rest < -0.5f || (rest == -0.5f && (whole & 1))) whole--;
    return tpu_clamp(whole + zero_point, low, high);
}
#endif

#endif
