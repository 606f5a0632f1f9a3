/* A program for DPU-MPI: dpu_mpi TEST PORT..., where the ranks take the ports in turn. */
#include "dpulib.h"
#include "get_ip.h"

#include <signal.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(3)))

enum { DEPTH = 32 };
static int rank, ranks;

struct job {
    int count, index, cookie, *send, *receive;
};

static struct job start(DPUContext *dpu, int count, int seed) {
    struct job job = {count, 0, 0, malloc(sizeof(int) * count * ranks + 1), calloc(count * ranks + 1, sizeof(int))};
    for (int at = 0; at < count * ranks; at++) job.send[at] = at * 7919u + rank * 104729u + seed;
    /* The two types may differ, as long as the bytes agree. */
    job.index = DPU_MPI_Ialltoall(dpu, job.send, count, MPI_INT, job.receive, 4 * count, MPI_BYTE, ranks);
    CHECK(job.index >= 0 && job.index < DEPTH);
    job.cookie = get_cookie(dpu, job.index);
    return job;
}

static void compare(struct job job) {
    int *expected = malloc(sizeof(int) * job.count * ranks + 1);
    MPI_Alltoall(job.send, job.count, MPI_INT, expected, job.count, MPI_INT, MPI_COMM_WORLD);
    CHECK(memcmp(expected, job.receive, sizeof(int) * job.count * ranks) == 0);
    free(expected), free(job.send), free(job.receive);
}

static void full_queue(DPUContext *dpu) {
    struct job jobs[DEPTH];
    int spare[64], is_reported[DEPTH] = {0};
    for (int at = 0; at < DEPTH; at++) jobs[at] = start(dpu, at % 8 == 1 ? 200001 : at * at, at);
    CHECK(DPU_MPI_Ialltoall(dpu, spare, 1, MPI_INT, spare + 32, 1, MPI_INT, ranks) == -1);
    /* Each rank has an order of its own. */
    for (int step = 0; step < DEPTH; step++) {
        struct job job = jobs[(step * (2 * rank + 7) + 19) % DEPTH];
        int index = job.index;
        if (step % 2) CHECK(DPU_MPI_Wait(dpu, job.cookie) == 0);
        else while ((index = DPU_MPI_Test(dpu, job.cookie)) == -1) usleep(100);
        CHECK(index == job.index);
    }
    CHECK(DPU_MPI_Test(dpu, jobs[0].cookie) == -2 && DPU_MPI_Wait(dpu, -5) == 1);
    CHECK(DPU_MPI_Poll(dpu) == -1 && DPU_MPI_Longpoll(dpu) == -1);
    for (int at = 0; at < DEPTH; at++) compare(jobs[at]);

    for (int at = 0; at < DEPTH; at++) jobs[at] = start(dpu, 100, at);
    for (int step = 0; step < DEPTH; step++) {
        int index;
        if (step % 2) index = DPU_MPI_Longpoll(dpu);
        else while ((index = DPU_MPI_Poll(dpu)) == -1) usleep(100);
        CHECK(index >= 0 && !is_reported[index]++);
        CHECK(DPU_MPI_Test(dpu, get_cookie(dpu, index)) == index);
    }
    for (int at = 0; at < DEPTH; at++) compare(jobs[at]);
}

static void types(DPUContext *dpu) {
    int data[128], backwards[] = {1, 0};
    MPI_Datatype pair, strided, reversed;
    MPI_Type_contiguous(2, MPI_INT, &pair), MPI_Type_commit(&pair);
    MPI_Type_vector(2, 1, 2, MPI_INT, &strided), MPI_Type_commit(&strided);
    MPI_Type_create_indexed_block(2, 1, backwards, MPI_INT, &reversed), MPI_Type_commit(&reversed);
    CHECK(DPU_MPI_Ialltoall(dpu, data, 1, strided, data + 64, 1, pair, ranks) == -1);
    CHECK(DPU_MPI_Ialltoall(dpu, data, 1, pair, data + 64, 1, reversed, ranks) == -1);
    CHECK(DPU_MPI_Ialltoall(dpu, data, 1, pair, data + 64, 1, MPI_INT, ranks) == -1);
    CHECK(DPU_MPI_Ialltoall(dpu, data, 1, pair, data + 64, 1, pair, ranks + 1) == -1);
    CHECK(DPU_MPI_Ialltoall(dpu, data, -1, pair, data + 64, -1, pair, ranks) == -1);
    for (int at = 0; at < 2 * ranks; at++) data[at] = 100 * rank + at;
    int index = DPU_MPI_Ialltoall(dpu, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, data, 1, pair, ranks);
    CHECK(DPU_MPI_Wait(dpu, get_cookie(dpu, index)) == 0);
    for (int at = 0; at < 2 * ranks; at++) CHECK(data[at] == 100 * (at / 2) + 2 * rank + at % 2);
    MPI_Type_free(&pair), MPI_Type_free(&strided), MPI_Type_free(&reversed);
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(offset_addr("no such", 0) == NULL && strcmp(offset_addr("lo", 255), "127.0.1.0") == 0);
    char *test = arguments[1], *address = offset_addr("lo", 0), *port = arguments[2 + rank % (count - 2)];
    DPUContext *dpu = DPU_Init(address, port, strcmp(test, "too-deep") == 0 ? DEPTH + rank : DEPTH);

    if (strcmp(test, "too-deep") == 0 || strcmp(test, "no-server") == 0) {
        CHECK(dpu == NULL);
    } else if (strcmp(test, "dead-server") == 0) {
        struct job job = {0};
        if (rank == 0) job = start(dpu, 1000, 0);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0) CHECK(kill(atoi(getenv("SERVER")), SIGKILL) == 0 && DPU_MPI_Longpoll(dpu) == -2);
        if (rank == 0) CHECK(DPU_MPI_Wait(dpu, job.cookie) == 1);
        MPI_Barrier(MPI_COMM_WORLD);
        CHECK(DPU_Exit(dpu) == 0);
    } else {
        full_queue(dpu);
        types(dpu);
        MPI_Barrier(MPI_COMM_WORLD);
        CHECK(DPU_MPI_Wait(dpu, start(dpu, 10 + rank, 0).cookie) == 1);
        CHECK(DPU_Exit(dpu) == 0);
    }
    printf("rank %d has passed\n", rank);
    MPI_Finalize();
    return 0;
}
