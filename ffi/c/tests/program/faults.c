/* Deadlines and recovery. */
#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "checks.h"

void faults(void) {
    weftlink_comm *hasty, *doomed, *shrunk;
    OK(weftlink_with_timeout(comm, UINT64_MAX, &hasty));
    OK(weftlink_barrier(hasty));
    OK(weftlink_finish(hasty));
    OK(weftlink_with_timeout(comm, 10, &hasty));
    FAILS(weftlink_recv(hasty, NULL, 0, rank, 99, NULL), WEFTLINK_ERROR_TIMEOUT, "10ms");
    OK(weftlink_finish(hasty));

    OK(weftlink_duplicate(comm, &doomed));
    BAD(weftlink_abort(doomed, NULL), "reason");
    if (rank == 0) OK(weftlink_abort(doomed, "on purpose"));
    FAILS(weftlink_recv(doomed, NULL, 0, previous, 0, NULL), WEFTLINK_ERROR_ABANDONED, "on purpose");
    uint64_t flags = ~(uint64_t)(1u << rank);
    int is_lost[MAX_RANKS], job_rank;
    memset(is_lost, 1, sizeof is_lost);
    OK(weftlink_agree(doomed, &flags, is_lost));
    CHECK(flags == ~(uint64_t)0 << ranks && !is_lost[0] && !is_lost[ranks - 1] && is_lost[ranks]);
    OK(weftlink_agree(doomed, &flags, NULL));
    OK(weftlink_shrink(doomed, &shrunk));
    OK(weftlink_job_rank(shrunk, next, &job_rank));
    CHECK(weftlink_size(shrunk) == ranks && job_rank == next);
    OK(weftlink_barrier(shrunk));
    OK(weftlink_finish(doomed));
    OK(weftlink_finish(shrunk));
    BAD(weftlink_write_flight_record(comm), "WEFTLINK_FLIGHT_DIR");

    int status;
    pid_t child = fork();
    /* It execs, because valgrind would report what a child leaks on purpose. */
    if (!child) _exit(execlp(weftlink_barrier(comm) == WEFTLINK_ERROR_FORKED ? "true" : "false", "child", (char *)NULL));
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}
