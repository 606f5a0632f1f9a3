/* How far apart the two cores of a job are, measured with no library in the way.
 *
 * The host of a virtual machine moves its cores between dies, which can change a time threefold. With
 * BENCH_CROSSING=LEAST:MOST, a batch counts only if a cache line crosses in that many microseconds both
 * before and after it. BENCH_LINES names a file of zeros that the ranks can map. */
#ifndef DISTANCE_H
#define DISTANCE_H

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "adapter.h"

static struct {
    _Atomic long *lines; /* for ranks 0 and 1, 128 bytes apart */
    long turn;
    int rank;
    double least, most;
} distance;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void start_measuring_distance(int rank) {
    const char *range = getenv("BENCH_CROSSING"), *path = getenv("BENCH_LINES");
    if (!range || !path || sscanf(range, "%lf:%lf", &distance.least, &distance.most) != 2) return;
    distance.lines = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    if (distance.lines == MAP_FAILED) perror(path), exit(1);
    distance.rank = rank;
}

/* Seconds. The best of several tries leaves interrupts out. */
static double pass_lines(void) {
    enum { TRIES = 5, ROUND_TRIPS = 40 };
    _Atomic long *own = distance.lines + 16 * distance.rank, *other = distance.lines + 16 * !distance.rank;
    double best = 1;
    for (int try = 0; try < TRIES; try++) {
        double start = now();
        for (int trip = 0; trip < ROUND_TRIPS; trip++) {
            long turn = ++distance.turn;
            if (distance.rank == 0) atomic_store_explicit(own, turn, memory_order_release);
            while (atomic_load_explicit(other, memory_order_acquire) < turn) {}
            if (distance.rank == 1) atomic_store_explicit(own, turn, memory_order_release);
        }
        double each = (now() - start) / ROUND_TRIPS / 2;
        if (each < best) best = each;
    }
    return best;
}

/* Microseconds, the same on every rank. If ranks 0 and 1 are not bound, they take a core each meanwhile. */
static double crossing(void) {
    lib_barrier();
    if (distance.rank > 1) return lib_max(0);
    cpu_set_t allowed, one;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&one);
    for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && seen++ == distance.rank % CPU_COUNT(&allowed)) CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
    double seconds = pass_lines();
    sched_setaffinity(0, sizeof allowed, &allowed);
    return lib_max(seconds * 1e6);
}

static bool is_in_range(double micros) { return micros >= distance.least && micros <= distance.most; }
static bool is_at_distance(void) { return !distance.lines || is_in_range(crossing()); }

/* A core that sleeps may wake up elsewhere. */
static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL); }

static void await_distance(void) {
    for (int naps = 1; !is_at_distance(); naps++) {
        if (naps > 15000) fputs("bench: the cores have not been at that distance for five minutes\n", stderr), exit(1);
        /* So that the wait is not taken for a slow library. */
        if (naps % 100 == 0) puts("waiting"), fflush(stdout);
        nap();
    }
}

#endif
