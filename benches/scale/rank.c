/* Starts, runs a checked allreduce and all-to-all, and ends. Link it with ../peers/adapter_weftlink.c.
 * Each rank prints one line of JSON: what it had used after each of the three steps. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "../peers/adapter.h"

struct usage {
    double cpu_ms, private_kib, shared_kib, descriptors;
};

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    exit(1);
}

static double milliseconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static struct usage measure(void) {
    /* A listing also has ".", ".." and its own descriptor. */
    struct usage usage = {milliseconds(CLOCK_PROCESS_CPUTIME_ID), 0, 0, -3};
    FILE *status = fopen("/proc/self/status", "r");
    require(status != NULL, "cannot read /proc/self/status");
    for (char line[256]; fgets(line, sizeof line, status);) {
        sscanf(line, "RssAnon: %lf", &usage.private_kib);
        sscanf(line, "RssShmem: %lf", &usage.shared_kib);
    }
    fclose(status);
    DIR *listing = opendir("/proc/self/fd");
    require(listing != NULL, "cannot list /proc/self/fd");
    while (readdir(listing)) usage.descriptors++;
    closedir(listing);
    return usage;
}

static void print(const char *step, struct usage usage) {
    printf(", \"%s\": {\"cpu_ms\": %f, \"private_kib\": %f, \"shared_kib\": %f, \"descriptors\": %f}", step,
           usage.cpu_ms, usage.private_kib, usage.shared_kib, usage.descriptors);
}

int main(void) {
    int rank, ranks;
    double began = milliseconds(CLOCK_MONOTONIC), cpu_before = milliseconds(CLOCK_PROCESS_CPUTIME_ID);
    lib_start(&rank, &ranks);
    double joined = milliseconds(CLOCK_MONOTONIC);
    struct usage start = measure();
    start.cpu_ms -= cpu_before;

    float own = rank, sum = -1;
    lib_allreduce_sum(&own, &sum, 1);
    require(sum == ranks * (ranks - 1.0) / 2, "the allreduce is wrong");
    struct usage allreduce = measure();

    long *blocks = calloc(2 * ranks, sizeof *blocks);
    require(blocks != NULL, "out of memory");
    for (long peer = 0; peer < ranks; peer++) blocks[peer] = 1 + (long)rank * ranks + peer;
    lib_alltoall(blocks, blocks + ranks, sizeof *blocks);
    for (long peer = 0; peer < ranks; peer++)
        require(blocks[ranks + peer] == 1 + peer * ranks + rank, "the all-to-all is wrong");
    struct usage alltoall = measure();
    lib_barrier();

    printf("{\"rank\": %d, \"began_ms\": %f, \"joined_ms\": %f", rank, began, joined);
    print("start", start);
    print("allreduce", allreduce);
    print("alltoall", alltoall);
    puts("}");
    lib_finish();
    return 0;
}
