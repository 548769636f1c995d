/* SPDX-License-Identifier: Apache-2.0
   Arm's DSP instructions, which see a word as two halves. They are volatile to keep the order in which the kernels list
   them: it needs the fewest registers. */
#ifndef TPU_DSP_H
#define TPU_DSP_H

#define TPU_INSTRUCTION static inline __attribute__((always_inline))
#define TPU_UNARY(name, text) \
    TPU_INSTRUCTION uint32_t name(uint32_t a) { \
        uint32_t result; \
        __asm__ volatile(text : "=r"(result) : "r"(a)); \
        return result; \
    }
#define TPU_BINARY(name, text) \
    TPU_INSTRUCTION uint32_t name(uint32_t a, uint32_t b) { \
        uint32_t result; \
        __asm__ volatile(text : "=r"(result) : "r"(a), "r"(b)); \
        return result; \
    }
#define TPU_ACCUMULATING(name, text) \
    TPU_INSTRUCTION int32_t name(int32_t sum, uint32_t a, uint32_t b) { \
        __asm__ volatile(text " %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b)); \
        return sum; \
    }

TPU_UNARY(tpu_even_bytes, "sxtb16 %0, %1")               /* bytes 0 and 2, signed, as halves */
TPU_UNARY(tpu_odd_bytes, "sxtb16 %0, %1, ror #8")        /* bytes 1 and 3 */
TPU_BINARY(tpu_add_even_bytes, "uxtab16 %0, %1, %2")     /* a's halves plus b's bytes 0 and 2, unsigned */
TPU_BINARY(tpu_add_odd_bytes, "uxtab16 %0, %1, %2, ror #8")
TPU_BINARY(tpu_low_halves, "pkhbt %0, %1, %2, lsl #16")  /* a's, then b's */
TPU_BINARY(tpu_high_halves, "pkhtb %0, %2, %1, asr #16")
TPU_BINARY(tpu_excess_bytes, "uqsub8 %0, %1, %2")        /* by how much each of a's bytes is above b's, or 0 */
TPU_ACCUMULATING(tpu_add_both_products, "smlad")
TPU_ACCUMULATING(tpu_add_low_product, "smlabb")
TPU_ACCUMULATING(tpu_add_high_product, "smlatt")

/* Four bytes at any address. */
TPU_INSTRUCTION uint32_t tpu_load_bytes(const uint8_t *at) {
    uint32_t word;
    __builtin_memcpy(&word, at, 4);
    return word;
}

TPU_INSTRUCTION void tpu_store_bytes(uint8_t *at, uint32_t word) { __builtin_memcpy(at, &word, 4); }

/* Two aligned words, which move in one instruction. */
typedef uint64_t __attribute__((may_alias, aligned(4))) tpu_pair;

TPU_INSTRUCTION void tpu_load_pair(const uint8_t *at, uint32_t *first, uint32_t *second) {
#ifdef __thumb2__
    __asm__ volatile("ldrd %0, %1, %2" : "=r"(*first), "=r"(*second) : "m"(*(const tpu_pair *)(const void *)at));
#else
    *first = tpu_load_bytes(at), *second = tpu_load_bytes(at + 4);
#endif
}

TPU_INSTRUCTION void tpu_store_pair(uint8_t *at, uint32_t first, uint32_t second) {
#ifdef __thumb2__
    __asm__ volatile("strd %1, %2, %0" : "=m"(*(tpu_pair *)(void *)at) : "r"(first), "r"(second));
#else
    tpu_store_bytes(at, first), tpu_store_bytes(at + 4, second);
#endif
}

#endif
