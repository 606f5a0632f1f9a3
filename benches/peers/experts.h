/* What experts.c needs of a library, beside adapter.h. Tokens are bf16, in ordinary heap memory.
 * Expert e lies on rank e / (EXPERTS / ranks). */
#ifndef EXPERTS_H
#define EXPERTS_H

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { HIDDEN = 7168, EXPERTS = 256, TOP_K = 8, ROW_BYTES = 2 * HIDDEN };

typedef uint16_t bf16;

static inline float widen(bf16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

static inline bf16 narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline void *allocate(size_t bytes) { return aligned_alloc(4096, (bytes + 4096) / 4096 * 4096); }

/* Prepares for batches of `tokens` on each rank. Returns 0 if it has no such method. */
int experts_start(const char *method, int rank, int ranks, int tokens);
void experts_finish(void);

/* Fills `rows` in the order of expert, source rank and token, and `counts` for each local expert. */
void experts_dispatch(const bf16 *tokens, const int32_t *choices, const float *weights, bf16 *rows, size_t *counts);
/* Gives each token of the last dispatch the weighted sum of its rows. */
void experts_combine(const bf16 *rows, bf16 *output);

#endif
