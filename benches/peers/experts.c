/* One timing loop for every library's dispatch and combine. Link it with an adapter (adapter.h) and
 * its counterpart for experts (experts.h), and start it on a number of ranks that divides 256:
 *
 *     experts METHOD:TOKENS...      e.g.  experts low-latency:128
 *
 * Prints "METHOD<tab>TOKENS<tab>MICROSECONDS" per case: the time of one dispatch and one combine,
 * the median of BATCHES batches, on the slowest rank. Successive dispatches have different tokens and
 * choices. The results are checked before and after the timing. */
#include "experts.h"

#include <math.h>
#include <stdio.h>
#include <time.h>

#include "adapter.h"

enum { BATCHES = 9, INPUTS = 2, CALLS_PER_BATCH = 8 };

static int rank, ranks, tokens;
static const char *name;
static bf16 *input[INPUTS], *rows, *output;
static int32_t *choices[INPUTS];
static float *weights;
static size_t counts[EXPERTS];

static uint64_t mix(uint64_t value) {
    value = (value + 1) * 0x9e3779b97f4a7c15;
    value = (value ^ value >> 32) * 0x9e3779b97f4a7c15;
    return value ^ value >> 32;
}

static uint64_t seed(int which, int of_rank, int token) { return mix(mix(mix(which) + of_rank) + token); }

static float value(uint64_t of_token, int at) { return (int8_t)mix(of_token + at) / 128.0f; }

/* TOP_K different experts, at random. */
static void choose(uint64_t of_token, int32_t *chosen) {
    for (int k = 0; k < TOP_K;) {
        of_token = mix(of_token);
        chosen[k] = of_token % EXPERTS;
        int earlier = 0;
        while (chosen[earlier] != chosen[k]) earlier++;
        k += earlier == k;
    }
}

/* What an expert multiplies by when results are checked. */
static float factor(int expert) { return (const float[]){1, -0.5f, 0.25f, -1, 0.5f}[expert % 5]; }

static void require(int holds, const char *otherwise) {
    if (holds) return;
    fprintf(stderr, "experts: rank %d: %s: %s\n", rank, name, otherwise);
    exit(1);
}

static void check(int which) {
    experts_dispatch(input[which], choices[which], weights, rows, counts);
    bf16 *row = rows;
    for (int local = 0; local < EXPERTS / ranks; local++) {
        int32_t expert = rank * (EXPERTS / ranks) + local, chosen[TOP_K];
        const bf16 *first = row;
        for (int from = 0; from < ranks; from++)
            for (int token = 0; token < tokens; token++) {
                uint64_t of_token = seed(which, from, token);
                choose(of_token, chosen);
                for (int k = 0; k < TOP_K; k++)
                    for (int at = 0; chosen[k] == expert && at < HIDDEN; at++, row++) {
                        require(widen(*row) == value(of_token, at), "wrong row");
                        *row = narrow(widen(*row) * factor(expert));
                    }
            }
        require(counts[local] == (size_t)(row - first) / HIDDEN, "wrong count");
    }
    memset(output, 0xff, (size_t)tokens * ROW_BYTES);
    experts_combine(rows, output);
    for (int token = 0; token < tokens; token++) {
        float times = 0;
        for (int at = token * TOP_K; at < (token + 1) * TOP_K; at++) times += weights[at] * factor(choices[which][at]);
        for (size_t at = (size_t)token * HIDDEN; at < (size_t)(token + 1) * HIDDEN; at++)
            require(fabsf(widen(output[at]) - times * widen(input[which][at])) <= 1 / 128.0f, "wrong sum");
    }
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static double batch(void) {
    lib_barrier();
    double start = now();
    for (int call = 0; call < CALLS_PER_BATCH; call++) {
        experts_dispatch(input[call % INPUTS], choices[call % INPUTS], weights, rows, counts);
        experts_combine(rows, output);
    }
    return lib_max((now() - start) / CALLS_PER_BATCH);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void run_case(void) {
    require(EXPERTS % ranks == 0, "the ranks do not divide the experts");
    require(experts_start(name, rank, ranks, tokens), "no such method");
    rows = allocate((size_t)ranks * tokens * TOP_K * ROW_BYTES);
    output = allocate((size_t)tokens * ROW_BYTES);
    weights = allocate(tokens * TOP_K * sizeof *weights);
    for (int at = 0; at < tokens * TOP_K; at++) weights[at] = (1 + mix(at) % 8) / 8.0f / TOP_K;
    for (int which = 0; which < INPUTS; which++) {
        input[which] = allocate((size_t)tokens * ROW_BYTES);
        choices[which] = allocate(tokens * TOP_K * sizeof **choices);
        for (int token = 0; token < tokens; token++) {
            uint64_t of_token = seed(which, rank, token);
            choose(of_token, choices[which] + token * TOP_K);
            for (int at = 0; at < HIDDEN; at++) input[which][(size_t)token * HIDDEN + at] = narrow(value(of_token, at));
        }
    }

    check(1);
    batch();
    double seconds[BATCHES];
    for (int i = 0; i < BATCHES; i++) seconds[i] = batch();
    qsort(seconds, BATCHES, sizeof *seconds, ascending);
    check(0);
    if (rank == 0) printf("%s\t%d\t%.1f\n", name, tokens, seconds[BATCHES / 2] * 1e6);
    fflush(stdout);

    experts_finish();
    for (int which = 0; which < INPUTS; which++) free(input[which]), free(choices[which]);
    free(rows), free(output), free(weights);
}

int main(int argc, char **argv) {
    lib_start(&rank, &ranks);
    for (int i = 1; i < argc; i++) {
        char method[32];
        name = argv[i];
        require(sscanf(argv[i], "%31[^:]:%d", method, &tokens) == 2 && tokens > 0, "expected METHOD:TOKENS");
        name = method;
        run_case();
    }
    lib_finish();
    return 0;
}
