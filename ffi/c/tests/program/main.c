/* Uses every call of the C API, rightly and wrongly, on any number of ranks.
 *
 *     program [single | cuda | rocm]
 *
 * "single" starts it as single-threaded. The others need that vendor's runtime, or its stand-in. */
#include <stdio.h>

#include "checks.h"

weftlink_comm *comm;
int rank, ranks, next, previous;

void check(int holds, const char *what, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "rank %d, %s:%d: %s (last error: %s)\n", rank, file, line, what, weftlink_last_error());
    exit(100);
}

static weftlink_result start_single_threaded(void) {
    const char *settings[] = {" weftlink_algorithms = scan:chain", NULL}, *malformed[] = {"tcp", NULL};
    weftlink_options options = {.size = sizeof options, .settings = malformed, .single_threaded = 1};
    BAD(weftlink_init_with(NULL, &comm), "options is NULL");
    BAD(weftlink_init_with(&options, &comm), "NAME=VALUE");
    options.settings = settings;
    OK(weftlink_init_with(&options, &comm));
    char name[32];
    weftlink_collective scan = {.size = sizeof scan, .kind = WEFTLINK_SCAN};
    OK(weftlink_algorithm(comm, &scan, name, sizeof name));
    CHECK(!strcmp(name, "chain"));
    return WEFTLINK_OK;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    int is_single = !strcmp(mode, "single");
    weftlink_result started = is_single ? start_single_threaded() : weftlink_init(&comm);
    if (started != WEFTLINK_OK) {
        fprintf(stderr, "%s\n", weftlink_last_error());
        return comm ? 100 : started;
    }
    rank = weftlink_rank(comm);
    ranks = weftlink_size(comm);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    CHECK(strchr(weftlink_version(), '.') != NULL);

    messages();
    probes();
    counters();
    if (!is_single) threads();
    collectives();
    rooted();
    operations();
    varying();
    in_flight();
    communicators();
    faults();
    embedding();
    windows();
    host_memory();
    resharding();
    experts();
    kv_cache();
    remote_calls();
    locks();
    if (!strcmp(mode, "cuda")) device_memory(WEFTLINK_CUDA);
    if (!strcmp(mode, "rocm")) device_memory(WEFTLINK_ROCM);
    bad_arguments();
    if (rank == 0 && ranks > 1) FAILS(weftlink_recv(comm, NULL, 0, 1, 8, NULL), WEFTLINK_ERROR_PEER_LOST, "rank 1");
    OK(weftlink_finish(comm));
    puts("passed");
    return 0;
}
