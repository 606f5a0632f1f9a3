/* Uses every call of the C API, rightly and wrongly, on any number of ranks. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <weftlink.h>

enum { MAX_RANKS = 8, LONG_MESSAGE = 3000001 };

static weftlink_comm *comm;
static int rank, ranks, next, previous;

static void check(int holds, const char *what, int line) {
    if (holds) return;
    fprintf(stderr, "rank %d, line %d: %s (last error: %s)\n", rank, line, what, weftlink_last_error());
    exit(100);
}

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == WEFTLINK_OK)
#define FAILS(call, code, text) CHECK((call) == (code) && strstr(weftlink_last_error(), text))

static void messages(void) {
    char *out = malloc(LONG_MESSAGE), *in = calloc(LONG_MESSAGE + 1, 1);
    weftlink_status status = {.size = sizeof status};
    weftlink_request requests[3], spent;
    memset(out, 'a' + rank, LONG_MESSAGE);

    OK(weftlink_start_send(comm, out, LONG_MESSAGE, next, 5, &requests[0]));
    OK(weftlink_start_recv(comm, in, LONG_MESSAGE + 1, WEFTLINK_ANY_SOURCE, 5, &requests[1]));
    spent = requests[1];
    OK(weftlink_wait(comm, &requests[1], &status));
    CHECK(status.source == previous && status.tag == 5 && status.bytes == LONG_MESSAGE);
    CHECK(in[0] == 'a' + previous && in[LONG_MESSAGE - 1] == in[0] && in[LONG_MESSAGE] == 0);
    FAILS(weftlink_wait(comm, &spent, NULL), WEFTLINK_ERROR_ARGUMENT, "already been waited for");
    OK(weftlink_start_send(comm, "12345", 5, next, 6, &requests[2]));

    FAILS(weftlink_recv(comm, in, 4, previous, 6, NULL), WEFTLINK_ERROR_MESSAGE_TOO_LARGE, "5 bytes");
    OK(weftlink_recv(comm, in, 5, previous, WEFTLINK_ANY_TAG, &status));
    CHECK(status.tag == 6 && memcmp(in, "12345", 5) == 0);
    OK(weftlink_wait_all(comm, requests, 3));
    CHECK(requests[0] == WEFTLINK_REQUEST_DONE);
    free(out);
    free(in);
}

static void counters(void) {
    weftlink_counters before = {.size = sizeof before}, after = before, unset = {.size = 0};
    weftlink_rail_counters rail = {.size = sizeof rail};
    char text[3];
    weftlink_set_trace_label(1);
    OK(weftlink_get_counters(comm, rank, &before));
    OK(weftlink_send(comm, "abc", 3, rank, 8));
    OK(weftlink_recv(comm, text, 3, rank, 8, NULL));
    OK(weftlink_get_counters(comm, rank, &after));
    CHECK(after.messages_sent == before.messages_sent + 1 && after.bytes_received == before.bytes_received + 3);
    OK(weftlink_get_rail_counters(comm, rank, 0, &rail));
    CHECK(after.rails == 1 && rail.is_up && rail.bytes_sent >= 3 && strcmp(rail.device, "self") == 0);
    FAILS(weftlink_get_counters(comm, rank, &unset), WEFTLINK_ERROR_ARGUMENT, "sizeof");
    FAILS(weftlink_get_counters(comm, rank, NULL), WEFTLINK_ERROR_ARGUMENT, "NULL");
    FAILS(weftlink_get_counters(comm, ranks, &after), WEFTLINK_ERROR_RANK, "out of range");
    FAILS(weftlink_get_rail_counters(comm, rank, -1, &rail), WEFTLINK_ERROR_ARGUMENT, "rail -1");
}

static void *receive_from_self(void *value) {
    OK(weftlink_recv(comm, value, sizeof(int), rank, 7, NULL));
    return NULL;
}

static void threads(void) {
    pthread_t thread;
    int sent = 42, received = 0;
    CHECK(pthread_create(&thread, NULL, receive_from_self, &received) == 0);
    OK(weftlink_barrier(comm));
    OK(weftlink_send(comm, &sent, sizeof sent, rank, 7));
    CHECK(pthread_join(thread, NULL) == 0 && received == 42);
}

static void collectives(void) {
    int32_t in[MAX_RANKS], out[MAX_RANKS], value = rank + 100;
    double greatest = rank;
    OK(weftlink_broadcast(comm, &value, sizeof value, ranks - 1));
    CHECK(value == ranks + 99);
    OK(weftlink_allreduce(comm, &greatest, &greatest, 1, WEFTLINK_F64, WEFTLINK_MAX));
    CHECK(greatest == ranks - 1);
    OK(weftlink_allreduce(comm, NULL, NULL, 0, WEFTLINK_F32, WEFTLINK_SUM));

    for (int i = 0; i < ranks; i++) in[i] = 10 * rank + i;
    OK(weftlink_alltoall(comm, in, out, sizeof *in));
    for (int i = 0; i < ranks; i++) CHECK(out[i] == 10 * i + rank);
    OK(weftlink_reduce_scatter(comm, in, &in[rank], 1, WEFTLINK_I32, WEFTLINK_SUM));
    OK(weftlink_allgather(comm, &in[rank], in, sizeof *in));
    for (int i = 0; i < ranks; i++) CHECK(in[i] == 5 * ranks * (ranks - 1) + ranks * i);
}

static void bad_arguments(void) {
    const weftlink_result argument = WEFTLINK_ERROR_ARGUMENT;
    weftlink_status unsized = {.size = 0};
    weftlink_request invented = 12345;
    float data[4] = {0};
    CHECK(weftlink_rank(NULL) == -1 && weftlink_size(NULL) == -1);
    FAILS(weftlink_init(NULL), argument, "NULL");
    FAILS(weftlink_barrier(NULL), argument, "communicator is NULL");
    FAILS(weftlink_send(comm, NULL, 1, 0, 0), argument, "data is NULL");
    FAILS(weftlink_send(comm, data, (size_t)-1, 0, 0), argument, "18446744073709551615");
    FAILS(weftlink_send(comm, data, 4, 0, WEFTLINK_ANY_TAG), argument, "WEFTLINK_ANY_TAG");
    FAILS(weftlink_send(comm, data, 4, 77, 0), WEFTLINK_ERROR_RANK, "rank 77");
    FAILS(weftlink_recv(comm, data, 4, -5, 0, NULL), WEFTLINK_ERROR_RANK, "rank -5");
    FAILS(weftlink_recv(comm, data, 4, 0, 0, &unsized), argument, "status.size");
    FAILS(weftlink_start_send(comm, data, 4, 0, 0, NULL), argument, "request is NULL");
    FAILS(weftlink_wait(comm, &invented, NULL), argument, "request");
    FAILS(weftlink_broadcast(comm, data, 4, 99), WEFTLINK_ERROR_RANK, "rank 99");
    FAILS(weftlink_allreduce(comm, data, data, 1, 55, WEFTLINK_SUM), argument, "55");
    FAILS(weftlink_allreduce(comm, data, data, 1, WEFTLINK_F32, -3), argument, "-3");
    FAILS(weftlink_allreduce(comm, data, data, 1, WEFTLINK_F32, WEFTLINK_BIT_OR), argument, "f32");
    FAILS(weftlink_allreduce(comm, data, data + 1, 3, WEFTLINK_F32, WEFTLINK_SUM), argument, "overlap");
    FAILS(weftlink_allreduce(comm, data, data, (size_t)1 << 62, WEFTLINK_F32, WEFTLINK_SUM), argument, "larger");
    OK(weftlink_barrier(comm));
}

int main(void) {
    weftlink_result started = weftlink_init(&comm);
    if (started != WEFTLINK_OK) {
        fprintf(stderr, "%s\n", weftlink_last_error());
        return comm ? 100 : started;
    }
    rank = weftlink_rank(comm);
    ranks = weftlink_size(comm);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;

    messages();
    counters();
    threads();
    collectives();
    bad_arguments();
    if (rank == 0 && ranks > 1) FAILS(weftlink_recv(comm, NULL, 0, 1, 8, NULL), WEFTLINK_ERROR_PEER_LOST, "rank 1");
    OK(weftlink_finish(comm));
    puts("passed");
    return 0;
}
