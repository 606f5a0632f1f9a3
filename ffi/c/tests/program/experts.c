/* Dispatch of tokens to experts. */
#include "checks.h"

enum { EXPERTS = 5, HIDDEN = 3, TOP_K = 2, TOKENS = 3, CAPACITY = MAX_RANKS * TOKENS * TOP_K };

static const int32_t CHOICES[TOKENS * TOP_K] = {4, 0, WEFTLINK_EXPERTS_MASKED, WEFTLINK_EXPERTS_MASKED, 2, 4};
static const float WEIGHTS[TOKENS * TOP_K] = {0.5f, 2, 9, 9, 1, 0.25f};
/* How often a batch chooses each expert, and what a token is multiplied by if expert e multiplies by e + 1. */
static const size_t CHOSEN[EXPERTS] = {1, 0, 1, 0, 2};
static const float FACTORS[TOKENS] = {4.5f, 0, 4.25f};

static float tokens[TOKENS * HIDDEN], rows[CAPACITY * HIDDEN], output[TOKENS * HIDDEN];

/* Each token's greatest is 127, so int8 holds it exactly. */
static float value(int of_rank, size_t token, size_t at) { return at == 0 ? 127 : of_rank * 10 + token * 3.0f + at; }

static weftlink_experts_config plain(void) {
    return (weftlink_experts_config){
        .size = sizeof(weftlink_experts_config), .experts = EXPERTS, .hidden = HIDDEN, .top_k = TOP_K, .data_type = WEFTLINK_F32};
}

static void check_and_compute(const weftlink_experts_dispatcher *dispatcher, const weftlink_experts_route *route) {
    weftlink_experts_route_info info = {.size = sizeof info};
    size_t first, count, token, row = 0;
    int from;
    float weight;
    OK(weftlink_experts_local(dispatcher, &first, &count));
    OK(weftlink_experts_route_describe(route, &info));
    CHECK(info.tokens == TOKENS && info.experts == count);
    for (size_t local = 0; local < count; local++) {
        CHECK(info.counts[local] == CHOSEN[first + local] * ranks);
        for (size_t end = row + info.counts[local]; row < end; row++) {
            OK(weftlink_experts_route_origin(route, row, &from, &token, &weight));
            CHECK(weight == WEIGHTS[token * TOP_K + (CHOICES[token * TOP_K] != (int32_t)(first + local))]);
            for (size_t at = 0; at < HIDDEN; at++) {
                CHECK(rows[row * HIDDEN + at] == value(from, token, at));
                rows[row * HIDDEN + at] *= first + local + 1;
            }
        }
    }
    CHECK(row == info.rows);
    BAD(weftlink_experts_route_origin(route, row, &from, &token, &weight), "out of range");
}

static void check_output(void) {
    for (size_t at = 0; at < TOKENS * HIDDEN; at++) CHECK(output[at] == tokens[at] * FACTORS[at / HIDDEN]);
    memset(output, 0xff, sizeof output);
}

static void whole_and_in_halves(weftlink_experts_config config) {
    weftlink_experts_dispatcher *dispatcher;
    weftlink_experts_route *route;
    size_t incoming;
    int ready = 0;
    OK(weftlink_experts_dispatcher_create(comm, &config, &dispatcher));
    OK(weftlink_experts_dispatch(dispatcher, tokens, CHOICES, WEIGHTS, TOKENS, rows, CAPACITY, &route));
    check_and_compute(dispatcher, route);
    OK(weftlink_experts_combine(dispatcher, route, rows, output, TOKENS));
    check_output();
    OK(weftlink_experts_route_free(route));

    OK(weftlink_experts_dispatch_send(dispatcher, tokens, CHOICES, WEIGHTS, TOKENS));
    OK(weftlink_experts_incoming_rows(dispatcher, &incoming));
    if (config.quantisation == WEFTLINK_EXPERTS_INT8) {
        int8_t values[CAPACITY * HIDDEN];
        float scales[CAPACITY];
        OK(weftlink_experts_dispatch_receive_quantised(dispatcher, values, scales, incoming, &route));
        for (size_t at = 0; at < incoming * HIDDEN; at++) rows[at] = values[at] * scales[at / HIDDEN];
    } else {
        OK(weftlink_experts_dispatch_receive(dispatcher, rows, incoming, &route));
    }
    check_and_compute(dispatcher, route);
    OK(weftlink_experts_combine_send(dispatcher, route, rows));
    OK(weftlink_experts_route_free(route));
    OK(weftlink_barrier(comm));
    while (!ready) OK(weftlink_experts_is_ready(dispatcher, &ready));
    OK(weftlink_experts_combine_receive(dispatcher, output, TOKENS));
    check_output();
    OK(weftlink_experts_dispatcher_free(dispatcher));
}

static void on_a_gpu(weftlink_vendor vendor) {
    weftlink_experts_config config = plain();
    weftlink_experts_dispatcher *dispatcher;
    weftlink_experts_route *route;
    void *its_tokens, *its_rows;
    uint32_t gpus;
    if (weftlink_count_gpus(vendor, &gpus) != WEFTLINK_OK || gpus == 0) return;
    OK(weftlink_allocate_on_gpu(vendor, 0, sizeof tokens, &its_tokens));
    OK(weftlink_allocate_on_gpu(vendor, 0, sizeof rows, &its_rows));
    OK(weftlink_copy(its_tokens, tokens, sizeof tokens));
    OK(weftlink_experts_dispatcher_create(comm, &config, &dispatcher));
    OK(weftlink_experts_dispatch(dispatcher, its_tokens, CHOICES, WEIGHTS, TOKENS, its_rows, CAPACITY, &route));
    OK(weftlink_copy(rows, its_rows, sizeof rows));
    check_and_compute(dispatcher, route);
    OK(weftlink_copy(its_rows, rows, sizeof rows));
    OK(weftlink_experts_combine(dispatcher, route, its_rows, its_tokens, TOKENS));
    OK(weftlink_copy(output, its_tokens, sizeof output));
    check_output();
    OK(weftlink_barrier(comm));
    BAD(weftlink_experts_combine_receive(dispatcher, its_tokens, 1 << 24), "runs past");
    OK(weftlink_experts_route_free(route));
    OK(weftlink_experts_dispatcher_free(dispatcher));
    OK(weftlink_free(its_tokens));
    OK(weftlink_free(its_rows));
}

/* Rank 0 makes each mistake, and the others hear of it. */
static void mistakes(void) {
    static const int32_t beyond[TOKENS * TOP_K] = {0, 0, 0, EXPERTS};
    static const char *const causes[] = {"choices is NULL", "token 1 chooses expert 5", "overlap", "route is NULL", "no memory"};
    weftlink_experts_config config = plain();
    weftlink_experts_dispatcher *dispatcher;
    weftlink_experts_route *route = NULL;
    for (int mistake = 0; mistake < 5; mistake++) {
        int own = rank == 0 ? mistake : -1;
        OK(weftlink_experts_dispatcher_create(comm, &config, &dispatcher));
        OK(weftlink_barrier(comm));
        if (own == 4) OK(weftlink_experts_abort(dispatcher, "no memory"));
        const int32_t *choices = own == 0 ? NULL : own == 1 ? beyond : CHOICES;
        FAILS(weftlink_experts_dispatch(dispatcher, own == 2 ? rows + 1 : tokens, choices, WEIGHTS, TOKENS, rows, CAPACITY,
                                        own == 3 ? NULL : &route),
              rank == 0 ? WEFTLINK_ERROR_ARGUMENT : WEFTLINK_ERROR_ABANDONED, causes[mistake]);
        CHECK(route == NULL);
        OK(weftlink_experts_dispatcher_free(dispatcher));
    }
    config.mode = rank == 0 ? 7 : WEFTLINK_EXPERTS_THROUGHPUT;
    if (rank == 0) BAD(weftlink_experts_dispatcher_create(comm, &config, &dispatcher), "7 is no weftlink_experts_mode");
    if (rank > 0) FAILS(weftlink_experts_dispatcher_create(comm, &config, &dispatcher), WEFTLINK_ERROR_MISMATCH, "rank 0 has refused");
    config = plain();
    config.data_type = WEFTLINK_I32;
    BAD(weftlink_experts_dispatcher_create(comm, &config, &dispatcher), "not i32");
    BAD(weftlink_experts_dispatcher_create(comm, NULL, &dispatcher), "config is NULL");
    BAD(weftlink_experts_combine_receive(dispatcher, output, TOKENS), "dispatcher is NULL");
}

void experts(void) {
    size_t all_on_the_last[MAX_RANKS] = {0};
    weftlink_experts_config config = plain();
    for (size_t at = 0; at < TOKENS * HIDDEN; at++) tokens[at] = value(rank, at / HIDDEN, at % HIDDEN);
    whole_and_in_halves(config);
    config.mode = WEFTLINK_EXPERTS_LOW_LATENCY;
    config.max_tokens = TOKENS;
    config.quantisation = WEFTLINK_EXPERTS_INT8;
    config.timeout_ms = 50000;
    all_on_the_last[ranks - 1] = EXPERTS;
    config.experts_per_rank = all_on_the_last;
    whole_and_in_halves(config);
    on_a_gpu(WEFTLINK_CUDA);
    on_a_gpu(WEFTLINK_ROCM);
    mistakes();
}
