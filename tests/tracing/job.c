/* The jobs that the tracing tests record: job NAME [ARGUMENT]. */
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <weftlink.h>

enum { LARGE = 3 << 20, BURST = 40, BURST_BYTES = 100000, FLOATS = 1 << 18 };

static weftlink_comm *world;
static int rank, ranks;
static char out[BURST * BURST_BYTES], in[BURST * BURST_BYTES];

static void check(weftlink_result result) {
    if (result == WEFTLINK_OK) return;
    fprintf(stderr, "job: rank %d: %s\n", rank, weftlink_last_error());
    exit(1);
}

/* Rank 0 sends to rank 1, and labels the message with its tag on both sides. */
static void one_message(size_t bytes, uint64_t tag) {
    weftlink_set_trace_label(0xca11000 + tag);
    if (rank == 0) check(weftlink_send(world, out, bytes, 1, tag));
    if (rank == 1) check(weftlink_recv(world, in, LARGE, WEFTLINK_ANY_SOURCE, tag, NULL));
    weftlink_set_trace_label(0);
}

static void mixed(void) {
    one_message(8, 1);
    one_message(100000, 2);
    one_message(LARGE, 3);

    /* More than the receiver keeps, all posted before it looks. */
    weftlink_request requests[BURST];
    for (int i = 0; i < BURST && rank == 0; i++)
        check(weftlink_start_send(world, out + i * BURST_BYTES, BURST_BYTES, 1, 4, &requests[i]));
    check(weftlink_barrier(world));
    if (rank == 1) usleep(20000);
    for (int i = 0; i < BURST && rank == 1; i++)
        check(weftlink_start_recv(world, in + i * BURST_BYTES, BURST_BYTES, 0, 4, &requests[i]));
    if (rank < 2) check(weftlink_wait_all(world, requests, BURST));

    check(weftlink_allreduce(world, out, in, 2, WEFTLINK_F32, WEFTLINK_SUM));
    check(weftlink_allreduce(world, out, in, FLOATS, WEFTLINK_F32, WEFTLINK_SUM));
    check(weftlink_broadcast(world, in, 1000, 1));
    check(weftlink_barrier(world));
}

/* A long message between buffers that the ranks can map, so both copy a share. */
static void mapped(void) {
    void *buffer;
    check(weftlink_allocate(LARGE, &buffer));
    check(weftlink_barrier(world));
    if (rank == 0) check(weftlink_send(world, buffer, LARGE, 1, 0));
    if (rank == 1) check(weftlink_recv(world, buffer, LARGE, 0, 0, NULL));
    check(weftlink_free(buffer));
}

/* Rank 1 comes 300 ms late to each of three allreduces. */
static void late(void) {
    check(weftlink_barrier(world));
    for (int i = 0; i < 3; i++) {
        if (rank == 1) usleep(300000);
        check(weftlink_allreduce(world, out, in, 256, WEFTLINK_F32, WEFTLINK_SUM));
    }
}

/* Rank 1 dies with a receive posted, while rank 0 waits for a message from it. */
static void killed(void) {
    weftlink_request request;
    weftlink_set_trace_label(0xdead);
    check(weftlink_start_recv(world, in, 4096, 1 - rank, 77, &request));
    check(weftlink_barrier(world));
    if (rank == 1) raise(SIGKILL);
    check(weftlink_wait(world, &request, NULL));
}

/* Of two ranks, only the first enters a second barrier. The other waits for a signal. */
static void stuck(void) {
    check(weftlink_barrier(world));
    if (rank == 0) check(weftlink_barrier(world));
    /* Until the message of that barrier is here. */
    for (weftlink_counters seen = {.size = sizeof seen}; seen.unmatched_messages == 0;) {
        check(weftlink_send(world, out, 0, rank, 0));
        check(weftlink_recv(world, in, 0, rank, 0, NULL));
        check(weftlink_get_counters(world, 0, &seen));
        usleep(1000);
    }
    puts("stuck");
    fflush(stdout);
    pause();
}

static weftlink_rail_counters second_rail(void) {
    weftlink_rail_counters counters = {.size = sizeof counters};
    check(weftlink_get_rail_counters(world, 1 - rank, 1, &counters));
    return counters;
}

/* Goes on with long messages until both ranks are content. */
static void exchange_until(int is_failed) {
    for (int content = 0; !content;) {
        one_message(LARGE, 0);
        content = is_failed ? second_rail().failures > 0 : rank == 0 || second_rail().bytes_received > 100000;
        check(weftlink_allreduce(world, &content, &content, 1, WEFTLINK_I32, WEFTLINK_MIN));
    }
}

/* Once the second of two rails is in use, rank 0 cuts its sockets that have this local address. */
static void cut(const char *address) {
    exchange_until(0);
    for (int fd = 0; fd < 100 && rank == 0; fd++) {
        struct sockaddr_in local, remote;
        socklen_t len = sizeof local;
        if (!getsockname(fd, (void *)&local, &len) && local.sin_family == AF_INET &&
            local.sin_addr.s_addr == inet_addr(address) && !getpeername(fd, (void *)&remote, &len))
            shutdown(fd, SHUT_RDWR);
    }
    exchange_until(1);
}

/* Messages go round the ranks, in bursts so that ranks that share a core need few turns. */
static void ring(long bursts) {
    for (long i = 0; i < bursts; i++) {
        for (int j = 0; j < 50; j++) check(weftlink_send(world, out, 8, (rank + 1) % ranks, 0));
        for (int j = 0; j < 50; j++) check(weftlink_recv(world, in, 8, (rank + ranks - 1) % ranks, 0, NULL));
    }
}

/* A job of one, which for each number on stdin sends itself a message with that tag, and says so. */
static void prompted(void) {
    for (int tag; scanf("%d", &tag) == 1; fflush(stdout)) {
        check(weftlink_send(world, out, 8, rank, tag));
        check(weftlink_recv(world, in, 8, rank, tag, NULL));
        printf("%d\n", tag);
    }
}

int main(int argc, char **argv) {
    const char *name = argv[1];
    check(weftlink_init(&world));
    rank = weftlink_rank(world);
    ranks = weftlink_size(world);
    if (!strcmp(name, "mixed")) mixed();
    else if (!strcmp(name, "mapped")) mapped();
    else if (!strcmp(name, "late")) late();
    else if (!strcmp(name, "killed")) killed();
    else if (!strcmp(name, "stuck")) stuck();
    else if (!strcmp(name, "ring") && argc == 3) ring(atol(argv[2]));
    else if (!strcmp(name, "cut") && argc == 3) cut(argv[2]);
    else if (!strcmp(name, "prompted")) prompted();
    else return 2;
    check(weftlink_finish(world));
    return 0;
}
