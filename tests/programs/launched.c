/* Takes the steps that its arguments name, under any launcher. scripts/test-launchers runs it.
 *
 *     job        starts Weftlink with no setting, checks it, and prints "rank R of N"
 *     fork       lets a child exit
 *     init, barrier, finalize     MPI's calls, if it was built with WITH_MPI
 *     callback, id                as "job", but through MPI_Allgather or MPI_Bcast
 *
 * Every rank of a job must have the same number in JOB_MARK. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weftlink.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "%s failed: %s\n", #condition, weftlink_last_error()), exit(1)

static void check_job(weftlink_options options) {
    weftlink_comm *comm;
    options.size = sizeof options;
    CHECK(weftlink_init_with(&options, &comm) == WEFTLINK_OK);
    int rank = weftlink_rank(comm), ranks = weftlink_size(comm);
    int mark = getenv("JOB_MARK") ? atoi(getenv("JOB_MARK")) : 0;
    int32_t mine[] = {1 << rank, mark}, sums[2];
    CHECK(weftlink_allreduce(comm, mine, sums, 2, WEFTLINK_I32, WEFTLINK_SUM) == WEFTLINK_OK);
    CHECK(sums[0] == (1 << ranks) - 1 && sums[1] == mark * ranks);
#ifdef WITH_MPI
    int is_on, is_over, mpi_rank = rank;
    MPI_Initialized(&is_on);
    MPI_Finalized(&is_over);
    if (is_on && !is_over) MPI_Comm_rank(MPI_COMM_WORLD, &mpi_rank);
    CHECK(mpi_rank == rank);
#endif
    CHECK(weftlink_finish(comm) == WEFTLINK_OK);
    printf("rank %d of %d\n", rank, ranks);
    fflush(stdout);
}

#ifdef WITH_MPI
static int allgather(const void *mine, void *all, size_t bytes, void *context) {
    return MPI_Allgather(mine, bytes, MPI_BYTE, all, bytes, MPI_BYTE, *(MPI_Comm *)context);
}

static void take_mpi_step(const char *step) {
    if (!strcmp(step, "init")) {
        CHECK(MPI_Init(NULL, NULL) == MPI_SUCCESS);
        return;
    }
    MPI_Comm world = MPI_COMM_WORLD;
    weftlink_job_id id;
    weftlink_options options = {.context = &world};
    MPI_Comm_rank(world, &options.rank);
    MPI_Comm_size(world, &options.ranks);
    if (!strcmp(step, "barrier")) {
        CHECK(options.ranks > 1 && MPI_Barrier(world) == MPI_SUCCESS);
    } else if (!strcmp(step, "callback")) {
        options.allgather = allgather;
        check_job(options);
    } else if (!strcmp(step, "id")) {
        CHECK(options.rank != 0 || weftlink_make_id(NULL, &id) == WEFTLINK_OK);
        MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, world);
        options.id = &id;
        check_job(options);
    } else {
        CHECK(!strcmp(step, "finalize") && MPI_Finalize() == MPI_SUCCESS);
    }
}
#endif

int main(int argc, char **argv) {
    for (int at = 1; at < argc; at++) {
        if (!strcmp(argv[at], "job")) {
            check_job((weftlink_options){0});
        } else if (!strcmp(argv[at], "fork")) {
            if (fork() == 0) exit(0);
            int status;
            CHECK(wait(&status) > 0 && status == 0);
        } else {
#ifdef WITH_MPI
            take_mpi_step(argv[at]);
#else
            CHECK(!"a step that needs no MPI");
#endif
        }
    }
    return 0;
}
