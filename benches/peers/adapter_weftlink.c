#include <stdio.h>
#include <stdlib.h>
#include <weftlink.h>

#include "adapter.h"

static weftlink_comm *world;

static void check(weftlink_result result) {
    if (result == WEFTLINK_OK) return;
    fprintf(stderr, "weftlink: %s\n", weftlink_last_error());
    exit(1);
}

void lib_start(int *rank, int *ranks) {
    check(weftlink_init(&world));
    *rank = weftlink_rank(world);
    *ranks = weftlink_size(world);
}

void lib_finish(void) { check(weftlink_finish(world)); }

/* It always gives whole pages. */
void *lib_allocate(size_t alignment, size_t bytes) {
    void *memory;
    (void)alignment;
    check(weftlink_allocate(bytes, &memory));
    return memory;
}

void lib_free(void *memory) { check(weftlink_free(memory)); }

void lib_send(const void *data, size_t bytes, int peer) { check(weftlink_send(world, data, bytes, peer, 0)); }

void lib_recv(void *data, size_t bytes, int peer) { check(weftlink_recv(world, data, bytes, peer, 0, NULL)); }

void lib_send_window(const void *data, size_t bytes, int count, int peer) {
    weftlink_request requests[64];
    for (int i = 0; i < count; i++)
        check(weftlink_start_send(world, (const char *)data + i * bytes, bytes, peer, 0, &requests[i]));
    check(weftlink_wait_all(world, requests, count));
}

void lib_recv_window(void *data, size_t bytes, int count, int peer) {
    weftlink_request requests[64];
    for (int i = 0; i < count; i++)
        check(weftlink_start_recv(world, (char *)data + i * bytes, bytes, peer, 0, &requests[i]));
    check(weftlink_wait_all(world, requests, count));
}

void lib_barrier(void) { check(weftlink_barrier(world)); }

double lib_max(double value) {
    check(weftlink_allreduce(world, &value, &value, 1, WEFTLINK_F64, WEFTLINK_MAX));
    return value;
}

void lib_allreduce_sum(const float *in, float *out, size_t count) {
    check(weftlink_allreduce(world, in, out, count, WEFTLINK_F32, WEFTLINK_SUM));
}

void lib_reduce_scatter_sum(const float *in, float *out, size_t count_per_rank) {
    check(weftlink_reduce_scatter(world, in, out, count_per_rank, WEFTLINK_F32, WEFTLINK_SUM));
}

void lib_allgather(const void *in, void *out, size_t bytes_per_rank) {
    check(weftlink_allgather(world, in, out, bytes_per_rank));
}

void lib_alltoall(const void *in, void *out, size_t bytes_per_rank) {
    check(weftlink_alltoall(world, in, out, bytes_per_rank));
}
