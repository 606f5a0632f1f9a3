/* Dispatch and combine by Weftlink, whose methods are its modes: throughput and low-latency. It needs
 * the adapter's communicator, so it includes the adapter. */
#include "adapter_weftlink.c"
#include "experts.h"

static weftlink_experts_dispatcher *dispatcher;
static weftlink_experts_route *route;
static size_t tokens, most_rows;

int experts_start(const char *method, int rank, int ranks, int count) {
    (void)rank;
    int is_low_latency = !strcmp(method, "low-latency");
    tokens = count, most_rows = tokens * ranks * TOP_K;
    weftlink_experts_config config = {.size = sizeof config, .experts = EXPERTS, .hidden = HIDDEN, .top_k = TOP_K,
                                      .data_type = WEFTLINK_BF16, .max_tokens = tokens,
                                      .mode = is_low_latency ? WEFTLINK_EXPERTS_LOW_LATENCY : WEFTLINK_EXPERTS_THROUGHPUT};
    check(weftlink_experts_dispatcher_create(world, &config, &dispatcher));
    return is_low_latency || !strcmp(method, "throughput");
}

void experts_finish(void) {
    check(weftlink_experts_route_free(route));
    check(weftlink_experts_dispatcher_free(dispatcher));
    route = NULL;
}

void experts_dispatch(const bf16 *input, const int32_t *choices, const float *weights, bf16 *rows, size_t *counts) {
    weftlink_experts_route_info info = {.size = sizeof info};
    check(weftlink_experts_route_free(route));
    check(weftlink_experts_dispatch(dispatcher, input, choices, weights, tokens, rows, most_rows, &route));
    check(weftlink_experts_route_describe(route, &info));
    memcpy(counts, info.counts, info.experts * sizeof *counts);
}

void experts_combine(const bf16 *rows, bf16 *output) { check(weftlink_experts_combine(dispatcher, route, rows, output, tokens)); }
