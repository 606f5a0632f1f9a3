/* Messages, requests, counters and threads. */
#include <pthread.h>

#include "checks.h"

void messages(void) {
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
    BAD(weftlink_wait(comm, &spent, NULL), "already been waited for");
    OK(weftlink_start_send(comm, "12345", 5, next, 6, &requests[2]));

    FAILS(weftlink_recv(comm, in, 4, previous, 6, NULL), WEFTLINK_ERROR_MESSAGE_TOO_LARGE, "5 bytes");
    OK(weftlink_recv(comm, in, 5, previous, WEFTLINK_ANY_TAG, &status));
    CHECK(status.tag == 6 && memcmp(in, "12345", 5) == 0);
    OK(weftlink_wait_all(comm, requests, 3));
    CHECK(requests[0] == WEFTLINK_REQUEST_DONE);
    free(out);
    free(in);
}

void probes(void) {
    weftlink_status status = {.size = sizeof status};
    weftlink_request request, cancelled;
    char text[4] = "", name[8];
    int found = 1;
    OK(weftlink_try_probe(comm, WEFTLINK_ANY_SOURCE, 9, &found, NULL));
    OK(weftlink_start_recv(comm, text, 4, previous, 9, &cancelled));
    OK(weftlink_test(comm, &cancelled, NULL));
    CHECK(!found && cancelled != WEFTLINK_REQUEST_DONE);
    OK(weftlink_cancel(comm, &cancelled));
    CHECK(cancelled == WEFTLINK_REQUEST_DONE);
    OK(weftlink_barrier(comm));

    OK(weftlink_send(comm, "abc", 4, next, 9));
    OK(weftlink_probe(comm, WEFTLINK_ANY_SOURCE, 9, &status));
    CHECK(status.source == previous && status.bytes == 4 && !*text);
    status.bytes = 0;
    OK(weftlink_try_probe(comm, previous, WEFTLINK_ANY_TAG, &found, &status));
    CHECK(found && status.bytes == 4 && status.tag == 9);
    OK(weftlink_start_recv(comm, text, 4, previous, 9, &request));
    status.tag = 0;
    while (request != WEFTLINK_REQUEST_DONE) OK(weftlink_test(comm, &request, &status));
    CHECK(!strcmp(text, "abc") && status.tag == 9);

    OK(weftlink_backend(comm, rank, name, sizeof name));
    CHECK(!strcmp(name, "self"));
    BAD(weftlink_backend(comm, rank, name, 4), "needs 5 bytes");
}

void counters(void) {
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
    BAD(weftlink_get_counters(comm, rank, &unset), "sizeof");
    BAD(weftlink_get_counters(comm, rank, NULL), "NULL");
    FAILS(weftlink_get_counters(comm, ranks, &after), WEFTLINK_ERROR_RANK, "out of range");
    BAD(weftlink_get_rail_counters(comm, rank, -1, &rail), "rail -1");
}

static void *receive_from_previous(void *value) {
    OK(weftlink_recv(comm, value, sizeof(int), previous, 7, NULL));
    return NULL;
}

/* No rank sends until every rank's other thread is blocked in its receive. */
void threads(void) {
    pthread_t thread;
    weftlink_counters waiting = {.size = sizeof waiting};
    int received = -1;
    CHECK(pthread_create(&thread, NULL, receive_from_previous, &received) == 0);
    while (!waiting.posted_receives) OK(weftlink_get_counters(comm, previous, &waiting));
    OK(weftlink_barrier(comm));
    OK(weftlink_send(comm, &rank, sizeof rank, next, 7));
    CHECK(pthread_join(thread, NULL) == 0 && received == previous);
}

void bad_arguments(void) {
    weftlink_status unsized = {.size = 0};
    weftlink_request invented = 12345;
    float data[4] = {0};
    CHECK(weftlink_rank(NULL) == -1 && weftlink_size(NULL) == -1);
    BAD(weftlink_init(NULL), "NULL");
    BAD(weftlink_barrier(NULL), "communicator is NULL");
    BAD(weftlink_send(comm, NULL, 1, 0, 0), "data is NULL");
    BAD(weftlink_send(comm, data, (size_t)-1, 0, 0), "18446744073709551615");
    BAD(weftlink_send(comm, data, 4, 0, WEFTLINK_ANY_TAG), "WEFTLINK_ANY_TAG");
    FAILS(weftlink_send(comm, data, 4, 77, 0), WEFTLINK_ERROR_RANK, "rank 77");
    FAILS(weftlink_recv(comm, data, 4, -5, 0, NULL), WEFTLINK_ERROR_RANK, "rank -5");
    BAD(weftlink_recv(comm, data, 4, 0, 0, &unsized), "status.size");
    BAD(weftlink_start_send(comm, data, 4, 0, 0, NULL), "request is NULL");
    BAD(weftlink_wait(comm, &invented, NULL), "request");
    FAILS(weftlink_broadcast(comm, data, 4, 99), WEFTLINK_ERROR_RANK, "rank 99");
    BAD(weftlink_allreduce(comm, data, data, 1, 55, WEFTLINK_SUM), "55");
    BAD(weftlink_allreduce(comm, data, data, 1, WEFTLINK_F32, -3), "-3");
    BAD(weftlink_allreduce(comm, data, data, 1, WEFTLINK_F32, WEFTLINK_BIT_OR), "f32");
    BAD(weftlink_allreduce(comm, data, data + 1, 3, WEFTLINK_F32, WEFTLINK_SUM), "overlap");
    BAD(weftlink_allreduce(comm, data, data, (size_t)1 << 62, WEFTLINK_F32, WEFTLINK_SUM), "larger");
    OK(weftlink_barrier(comm));
}
