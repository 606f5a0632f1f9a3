/* host VERSION [CASE...]
 *
 * Starts two ranks, which load libnccl-net-$NCCL_NET_PLUGIN.so and run the cases: by default all
 * that need nothing more. WEFTLINK_TEST_DEVICES="a0,a1 b0,b1" gives each rank its devices, and
 * WEFTLINK_TEST_SCALE divides the sizes. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host.h"

enum { SECONDS_PER_CASE = 180 };

static const struct {
    const char *name;
    void (*run)(void);
    bool by_default;
} cases[] = {
    {"properties", properties_case, true},
    {"virtual_devices", virtual_devices_case, true},
    {"connecting", connecting_case, true},
    {"one_thread", one_thread_case, true},
    {"many_comms", many_comms_case, true},
    {"sizes", sizes_case, true},
    {"depth", depth_case, true},
    {"tags", tags_case, true},
    {"lines", lines_case, true},
    {"registrations", registrations_case, true},
    {"closing", closing_case, true},
    {"threads", threads_case, true},
    {"absence", absence_case, true},
    {"bad_arguments", bad_arguments_case, true},
    {"bad_handles", bad_handles_case, true},
    {"oversize", oversize_case, true},
    {"reloading", reloading_case, true},
    {"gpu", gpu_case, false},
    {"label", label_case, false},
    {"rail", rail_case, false},
    /* Rank 1 does not outlive it. */
    {"death", death_case, true},
};
enum { CASES = sizeof cases / sizeof *cases, DEATH = CASES - 1 };

static void time_out(int signal) {
    (void)signal;
    fail(__FILE__, __LINE__, "it hangs");
}

static void take_own_devices(void) {
    char both[256];
    if (!getenv("WEFTLINK_TEST_DEVICES")) return;
    snprintf(both, sizeof both, "%s", getenv("WEFTLINK_TEST_DEVICES"));
    char *first = strtok(both, " "), *second = strtok(NULL, " ");
    CHECK(first && second && !setenv("WEFTLINK_DEVICES", rank ? second : first, 1));
}

static void run_rank(const bool *wanted) {
    CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    signal(SIGALRM, time_out);
    take_own_devices();
    load_plugin();
    int count;
    CHECK(net->devices(&count) == INVALID_USAGE);
    OK(net_init(&context, -1));
    CHECK(was_logged(LOG_INFO, "takes connections at"));
    for (size_t i = 0; i < CASES; i++) {
        if (!wanted[i]) continue;
        running = cases[i].name;
        alarm(SECONDS_PER_CASE);
        forget_log();
        cases[i].run();
        if (i != DEATH) meet();
        if (rank == 0) printf("v%d %s: passed\n", version, running);
    }
    running = "finalize";
    OK(net_finalize(context));
    exit(0);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(argc >= 2 && (version = atoi(argv[1])) >= 6 && version <= 12);
    bool wanted[CASES];
    int named = 0;
    for (size_t i = 0; i < CASES; i++) {
        wanted[i] = argc == 2 && cases[i].by_default;
        for (int j = 2; j < argc; j++)
            if (!strcmp(argv[j], cases[i].name)) wanted[i] = true, named++;
    }
    CHECK(named == argc - 2);

    int ends[2];
    pid_t ranks[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    for (rank = 0; rank < 2; rank++) {
        CHECK((ranks[rank] = fork()) >= 0);
        if (ranks[rank]) continue;
        side_channel = ends[rank];
        close(ends[!rank]);
        run_rank(wanted);
    }
    close(ends[0]);
    close(ends[1]);
    for (int ended = 0; ended < 2; ended++) {
        int status;
        rank = wait(&status) == ranks[1];
        bool should_die = rank == 1 && wanted[DEATH];
        if (should_die ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL : status == 0) continue;
        fprintf(stderr, "FAILED: v%d: rank %d ended with the status %#x\n", version, rank, status);
        return 1;
    }
    return 0;
}
