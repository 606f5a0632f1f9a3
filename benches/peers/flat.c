/* What must not slow a small message. It prints "NAME<tab>VALUE":
 *
 *     flat peers      8-byte latency in microseconds between ranks 0 and 1, with receives from any
 *                     source, after every other rank has exchanged a message with both
 *     flat matching   that latency behind 10,000 receives or messages, over that behind one
 *     flat waiting    the percentage of a core that a rank uses while it waits for a second */
#define _GNU_SOURCE
#include <sched.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Included whole, for its communicator. */
#include "adapter_weftlink.c"

enum { BATCHES = 9, TRIPS = 20000, MANY = 10000, PING = 1, FIRST_UNUSED_TAG = 2 };

static int rank, ranks;

static double seconds(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values) {
    qsort(values, BATCHES, sizeof *values, ascending);
    return values[BATCHES / 2];
}

static double latency(int source) {
    double start = 0;
    for (long trip = -TRIPS / 10, word = 0; trip < TRIPS; trip++) {
        if (trip == 0) start = seconds(CLOCK_MONOTONIC);
        if (rank == 0) check(weftlink_send(world, &trip, 8, 1, PING));
        check(weftlink_recv(world, &word, 8, source, PING, NULL));
        if (rank == 1) check(weftlink_send(world, &word, 8, 0, PING));
        if (word != trip) abort();
    }
    return (seconds(CLOCK_MONOTONIC) - start) / TRIPS / 2 * 1e6;
}

/* The launcher binds no rank of a job that has more ranks than cores. */
static void take_a_core(void) {
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank) CPU_SET(cpu, &own);
    if (ranks > CPU_COUNT(&allowed) && ranks > 2) sched_setaffinity(0, sizeof own, &own);
}

static void peers(void) {
    char byte = 0;
    double times[BATCHES];
    if (rank >= 2) {
        for (int busy = 0; busy < 2; busy++) {
            lib_recv(&byte, 1, busy);
            lib_send(&byte, 1, busy);
        }
        return lib_recv(&byte, 1, 0);
    }
    for (int idle = 2; idle < ranks; idle++) {
        lib_send(&byte, 1, idle);
        lib_recv(&byte, 1, idle);
    }
    take_a_core();
    for (int i = 0; i < BATCHES; i++) times[i] = latency(WEFTLINK_ANY_SOURCE);
    for (int idle = 2; idle < ranks && rank == 0; idle++) lib_send(&byte, 1, idle);
    if (rank == 0) printf("latency\t%.4f\n", median(times));
}

/* Each of the others has a tag of its own, and is matched afterwards. */
static double latency_behind(int count, int are_receives) {
    static weftlink_request requests[MANY];
    static long words[MANY];
    double time = 0;
    for (int phase = 0; phase < 2; phase++) {
        for (long i = 0; i < count; i++) {
            if (phase == are_receives) check(weftlink_send(world, &i, 8, !rank, FIRST_UNUSED_TAG + i));
            else check(weftlink_start_recv(world, &words[i], 8, !rank, FIRST_UNUSED_TAG + i, &requests[i]));
        }
        if (phase == 0) time = latency(!rank);
    }
    check(weftlink_wait_all(world, requests, count));
    for (long i = 0; i < count; i++)
        if (words[i] != i) abort();
    lib_barrier();
    return time;
}

static void matching(void) {
    for (int are_receives = 0; are_receives < 2; are_receives++) {
        double ratios[BATCHES];
        for (int i = 0; i < BATCHES; i++) {
            double one = latency_behind(1, are_receives);
            ratios[i] = latency_behind(MANY, are_receives) / one;
        }
        if (rank == 0) printf("%s\t%.3f\n", are_receives ? "receives" : "messages", median(ratios));
    }
}

static void waiting(void) {
    char byte = 0;
    lib_barrier();
    if (rank == 1) {
        sleep(1);
        return lib_send(&byte, 1, 0);
    }
    double began = seconds(CLOCK_MONOTONIC), used = seconds(CLOCK_PROCESS_CPUTIME_ID);
    lib_recv(&byte, 1, 1);
    used = seconds(CLOCK_PROCESS_CPUTIME_ID) - used;
    printf("percent\t%.2f\n", 100 * used / (seconds(CLOCK_MONOTONIC) - began));
}

int main(int argc, char **argv) {
    lib_start(&rank, &ranks);
    if (argc == 2 && !strcmp(argv[1], "peers")) peers();
    else if (argc == 2 && !strcmp(argv[1], "matching")) matching();
    else if (argc == 2 && !strcmp(argv[1], "waiting")) waiting();
    else return 2;
    lib_finish();
    return 0;
}
