/* How long the survivors take to learn that a rank has died. Rank 1 is killed while the others run
 * allreduces ("busy"), or have waited 0.2 s for its message ("asleep"). Each prints its milliseconds.
 *
 * Built with -DULFM it runs on MPI. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef ULFM
#include <mpi.h>
#include <mpi-ext.h>
static int start(void) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
}
static int sum(double *value) { return MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); }
static int receive(void) { return MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }
static int names_a_death(int code) {
    MPI_Error_class(code, &code);
    return code == MPIX_ERR_PROC_FAILED || code == MPIX_ERR_REVOKED;
}
static void give_up(void) { MPIX_Comm_revoke(MPI_COMM_WORLD); }
#else
#include <weftlink.h>
static weftlink_comm *comm;
static int start(void) { return weftlink_init(&comm) ? -1 : weftlink_rank(comm); }
static int sum(double *value) { return weftlink_allreduce(comm, value, value, 1, WEFTLINK_F64, WEFTLINK_SUM); }
static int receive(void) { return weftlink_recv(comm, NULL, 0, 1, 0, NULL); }
static int names_a_death(int code) {
    return code == WEFTLINK_ERROR_PEER_LOST && !strncmp(weftlink_last_error(), "rank 1 ", 7);
}
static void give_up(void) {}
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    int is_busy = argc > 1 && !strcmp(argv[1], "busy"), rank = start(), code;
    double zero = 0, moment = rank ? 0 : now() + 0.2;
    if (rank < 0 || sum(&moment)) return 1;
    if (rank == 1) {
        /* The kernel kills it at a moment that all know, whatever it is doing. */
        struct sigevent kill = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
        struct itimerspec when = {.it_value = {(time_t)moment, (long)((moment - (time_t)moment) * 1e9)}};
        timer_t timer;
        if (timer_create(CLOCK_MONOTONIC, &kill, &timer) || timer_settime(timer, TIMER_ABSTIME, &when, NULL)) return 1;
        if (!is_busy) pause();
    }
    while (!(code = is_busy ? sum(&zero) : receive())) {}
    double took = now() - moment;
    if (!names_a_death(code) || took < 0) return 1;
    if (is_busy) give_up();
    printf("%.3f\n", took * 1e3);
    fflush(stdout);
    /* A survivor's own end must not be what the others hear of. */
    usleep(300000);
    _exit(0);
}
