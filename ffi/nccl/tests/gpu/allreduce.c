/* Checked allreduces by real NCCL, on two processes. scripts/test-nccl-gpu runs it.
 *
 * It declares the few calls that it makes, so it needs the libraries and not their headers. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct { char bytes[128]; } unique_id;
enum { NCCL_INT32 = 2, NCCL_SUM = 0, MOST = 4 << 20 };

int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(void **memory, size_t bytes);
int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes);
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes);
int ncclGetUniqueId(unique_id *id);
int ncclCommInitRank(void **comm, int ranks, unique_id id, int rank);
int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, void *comm, void *stream);
int ncclCommDestroy(void *comm);

static int rank;

#define ZERO(call) zero(call, #call)
static void zero(long code, const char *call) {
    if (!code) return;
    fprintf(stderr, "rank %d: %s gave %ld\n", rank, call, code);
    exit(1);
}

static int value(size_t index, size_t count) { return (index * 31 + count) % 1000003; }

int main(void) {
    int ends[2], gpus;
    ZERO(pipe(ends));
    pid_t child = fork();
    ZERO(child < 0);
    rank = !child;
    alarm(300);
    close(ends[rank]);
    /* Ranks that seem to be on different hosts use the network, and may share a GPU. */
    ZERO(setenv("NCCL_HOSTID", rank ? "second" : "first", 1));

    void *context, *comm, *memory;
    ZERO(cuInit(0));
    ZERO(cuDeviceGetCount(&gpus));
    ZERO(cuDevicePrimaryCtxRetain(&context, rank % gpus));
    ZERO(cuCtxSetCurrent(context));
    unique_id id;
    if (rank == 0) ZERO(ncclGetUniqueId(&id));
    ZERO((rank ? read(ends[0], &id, sizeof id) : write(ends[1], &id, sizeof id)) != sizeof id);
    ZERO(ncclCommInitRank(&comm, 2, id, rank));

    int *copy = malloc(MOST * sizeof *copy);
    ZERO(cuMemAlloc_v2(&memory, MOST * sizeof *copy));
    for (size_t count = 1; count <= MOST; count = count * 8 + 3) {
        for (size_t i = 0; i < count; i++) copy[i] = value(i, count) * (rank + 1);
        ZERO(cuMemcpyHtoD_v2(memory, copy, count * sizeof *copy));
        ZERO(ncclAllReduce(memory, memory, count, NCCL_INT32, NCCL_SUM, comm, NULL));
        ZERO(cuCtxSynchronize());
        ZERO(cuMemcpyDtoH_v2(copy, memory, count * sizeof *copy));
        for (size_t i = 0; i < count; i++) ZERO(copy[i] - 3 * value(i, count));
    }
    ZERO(ncclCommDestroy(comm));

    int status = 0;
    if (rank == 0) ZERO(waitpid(child, &status, 0) != child);
    return status != 0;
}
