/* SPDX-License-Identifier: Apache-2.0
   What all kernels share. Applications need only the model's own header.

   A kernel takes a constant description of its layer. When optimising, each use is inlined, so the compiler
   folds every shape, type and clamp into the code and drops the branches that the layer does not take. A right shift of
   a negative number is taken to be arithmetic, and a conversion to a signed type to wrap, as on every current compiler. */
#ifndef TPU_RUNTIME_H
#define TPU_RUNTIME_H

#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The constants are little-endian."
#endif

/* The three paths give the same bits. Define TPU_PLAIN to force the last. */
#if !defined(TPU_PLAIN) && defined(__ARM_FEATURE_MVE) && defined(__GNUC__)
#define TPU_HELIUM 1
#define TPU_DSP 0
#include <arm_mve.h>
#elif !defined(TPU_PLAIN) && defined(__ARM_FEATURE_SIMD32) && defined(__GNUC__)
#define TPU_HELIUM 0
#define TPU_DSP 1
#include "tpu_dsp.h"
#else
#define TPU_HELIUM 0
#define TPU_DSP 0
#endif

#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define TPU_INLINE static inline __attribute__((always_inline))
#else
#define TPU_INLINE static inline
#endif

#if defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__) && (__GNUC__ >= 8 || __clang_major__ >= 13)
#define TPU_PRAGMA(text) _Pragma(#text)
#define TPU_UNROLL(times) TPU_PRAGMA(GCC unroll times)
#else
#define TPU_UNROLL(times)
#endif

#ifdef __GNUC__
#define TPU_OUTLINED static __attribute__((noinline)) /* so that one layer's scratch is on the stack at a time */
#define TPU_BYTES __builtin_memcpy                    /* a plain load or store, under -ffreestanding too */
#define TPU_ALIGNED __builtin_assume_aligned
#else
#define TPU_OUTLINED static
#define TPU_BYTES memcpy
#define TPU_ALIGNED(address, bytes) (address)
#endif

#if defined(__GNUC__) && !defined(__clang__) /* it cannot see that scratch is filled in one loop before the next reads it */
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#ifndef TPU_USES_FLOAT
#define TPU_USES_FLOAT 0
#endif

#define TPU_PANEL 16 /* channels whose parameters lie together */

enum { TPU_NONE, TPU_BOOL, TPU_U8, TPU_I4, TPU_I8, TPU_I16, TPU_I32, TPU_I64, TPU_F32 };
enum { TPU_HALF_UP, TPU_HALF_AWAY, TPU_HALF_EVEN, TPU_DOUBLE };

/* How a tensor's elements lie: `row` and `lane` are the bytes from one to the next along two axes. */
typedef struct {
    int32_t dtype, row, lane;
    int64_t zero_point;
} tpu_operand;

/* Most kernels fill `height` rows of `width` lanes. The model's own loops go over any further axes. */
typedef struct {
    int32_t height, width;
    tpu_operand out, a, b, c;
} tpu_rows;

#define TPU_FOR_EACH(rows, row, lane) \
    for (int32_t row = 0; row < (rows).height; row++) \
        for (int32_t lane = 0; lane < (rows).width; lane++)

int64_t tpu_shift_round(int64_t total, int rshift, int rounding);
int32_t tpu_square_root(int64_t square);

TPU_INLINE int32_t tpu_min(int32_t a, int32_t b) { return a < b ? a : b; }
TPU_INLINE int32_t tpu_max(int32_t a, int32_t b) { return a > b ? a : b; }
TPU_INLINE int32_t tpu_round_up(int32_t count, int32_t unit) { return (count + unit - 1) / unit * unit; }

TPU_INLINE int64_t tpu_clamp(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
}

TPU_INLINE int tpu_bit_length(uint32_t bits) {
#ifdef __GNUC__
    return bits ? 8 * (int)sizeof(long) - __builtin_clzl(bits) : 0;
#else
    int length = 0;
    for (; bits; bits >>= 1) length++;
    return length;
#endif
}

TPU_INLINE int32_t tpu_itemsize(int32_t dtype) {
    return dtype == TPU_I64 ? 8 : dtype == TPU_I32 || dtype == TPU_F32 ? 4 : dtype == TPU_I16 ? 2 : 1;
}

/* A float is loaded and stored as its bits. */
TPU_INLINE int64_t tpu_load(const uint8_t *at, int32_t dtype) {
    int16_t i16;
    int32_t i32;
    int64_t i64;
    switch (tpu_itemsize(dtype)) {
    case 1: return dtype == TPU_I8 ? *(const int8_t *)at : *at;
    case 2: TPU_BYTES(&i16, TPU_ALIGNED(at, 2), 2); return i16;
    case 4: TPU_BYTES(&i32, TPU_ALIGNED(at, 4), 4); return i32;
    default: TPU_BYTES(&i64, TPU_ALIGNED(at, 4), 8); return i64;
    }
}

TPU_INLINE void tpu_store(uint8_t *at, int32_t dtype, int64_t value) {
    uint16_t u16 = (uint16_t)value;
    uint32_t u32 = (uint32_t)value;
    switch (tpu_itemsize(dtype)) {
    case 1: *at = (uint8_t)value; break;
    case 2: TPU_BYTES(TPU_ALIGNED(at, 2), &u16, 2); break;
    case 4: TPU_BYTES(TPU_ALIGNED(at, 4), &u32, 4); break;
    default: TPU_BYTES(TPU_ALIGNED(at, 4), &value, 8);
    }
}

TPU_INLINE int32_t tpu_word(const uint8_t *words, int32_t index) { return (int32_t)tpu_load(words + 4 * index, TPU_I32); }

/* An element as it is stored. */
TPU_INLINE int64_t tpu_get(const tpu_operand *x, const uint8_t *data, int32_t row, int32_t lane) {
    return tpu_load(data + row * x->row + lane * x->lane, x->dtype);
}

/* An element less its zero point, which is how arithmetic sees it. */
TPU_INLINE int64_t tpu_centred(const tpu_operand *x, const uint8_t *data, int32_t row, int32_t lane) {
    int64_t stored = tpu_get(x, data, row, lane);
    return tpu_itemsize(x->dtype) < 4 ? (int32_t)stored - (int32_t)x->zero_point : stored - x->zero_point;
}

TPU_INLINE void tpu_put(const tpu_operand *y, uint8_t *data, int32_t row, int32_t lane, int64_t value) {
    tpu_store(data + row * y->row + lane * y->lane, y->dtype, value);
}

#if TPU_HELIUM || TPU_DSP
/* Hides where a word came from, so that a loop which stores it does not become a call. */
TPU_INLINE uint32_t tpu_opaque(uint32_t word) {
    __asm__("" : "+r"(word));
    return word;
}
#endif

#if TPU_HELIUM
/* GCC 12 takes a predicated store to write the whole vector, and would drop earlier stores to the other lanes. */
#define TPU_PARTLY(at, store) do { __asm__ volatile("" : : "r"(at) : "memory"); store; } while (0)
#endif

/* As memcpy, which small C libraries do a byte at a time. */
TPU_INLINE void tpu_move(uint8_t *to, const uint8_t *from, int32_t bytes) {
#if TPU_HELIUM
    if (bytes >= 16) {
        TPU_UNROLL(4) for (int32_t at = 0; at < bytes - 16; at += 16) vstrbq_u8(to + at, vldrbq_u8(from + at));
        vstrbq_u8(to + bytes - 16, vldrbq_u8(from + bytes - 16));
        return;
    }
#endif
#if TPU_HELIUM || TPU_DSP
    TPU_UNROLL(4) for (int32_t left = bytes >> 2; left > 0; left--, to += 4, from += 4) {
        uint32_t word;
        TPU_BYTES(&word, from, 4);
        word = tpu_opaque(word);
        TPU_BYTES(to, &word, 4);
    }
    if (bytes & 2) TPU_BYTES(to, from, 2);
    if (bytes & 1) to[bytes & 2] = from[bytes & 2];
#else
    memcpy(to, from, (size_t)bytes);
#endif
}

#if TPU_USES_FLOAT
TPU_INLINE float tpu_float(int64_t bits) {
    uint32_t word = (uint32_t)bits;
    float value;
    TPU_BYTES(&value, &word, 4);
    return value;
}

TPU_INLINE int32_t tpu_bits(float value) {
    int32_t bits;
    TPU_BYTES(&bits, &value, 4);
    return bits;
}
#endif

#endif
