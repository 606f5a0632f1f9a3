/* Overlap of MPI_Ialltoall with computing, by the method of `weftlink bench overlap`.
 *
 *   overlap BYTES...    prints: bytes, microseconds alone, overlap in percent, microseconds of CPU
 */
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static int rank, ranks;
static unsigned char *input, *output;

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void compute(double seconds) {
    static volatile double sink = 1;
    for (double began = now(CLOCK_MONOTONIC); now(CLOCK_MONOTONIC) - began < seconds; sched_yield()) {
        double x = sink;
        for (int step = 0; step < 200; step++) x = x * 0.9999999 + 0.1;
        sink = x;
    }
}

static unsigned char value(int from, size_t index) { return index * 2654435761u >> 13 ^ from; }

/* Gives the means of the whole time, of the computing, and of the CPU's time apart from that. */
static void phase(size_t block, int iterations, double computing, double means[3]) {
    for (size_t at = 0; at < block * ranks; at++)
        input[at] = value(rank, at), output[at] = ~value(at / block, rank * block + at % block);
    means[0] = means[1] = means[2] = 0;
    for (int iteration = 0; iteration < iterations; iteration++) {
        MPI_Request request;
        MPI_Barrier(MPI_COMM_WORLD);
        double cpu = now(CLOCK_PROCESS_CPUTIME_ID), began = now(CLOCK_MONOTONIC);
        MPI_Ialltoall(input, block, MPI_BYTE, output, block, MPI_BYTE, MPI_COMM_WORLD, &request);
        means[1] -= now(CLOCK_MONOTONIC), means[2] += now(CLOCK_THREAD_CPUTIME_ID);
        compute(computing);
        means[2] -= now(CLOCK_THREAD_CPUTIME_ID), means[1] += now(CLOCK_MONOTONIC);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        means[0] += now(CLOCK_MONOTONIC) - began, means[2] += now(CLOCK_PROCESS_CPUTIME_ID) - cpu;
    }
    MPI_Allreduce(MPI_IN_PLACE, means, 3, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    for (int which = 0; which < 3; which++) means[which] /= iterations * ranks;
    for (size_t at = 0; at < block * ranks; at++)
        if (output[at] != value(at / block, rank * block + at % block)) MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int at = 1; at < count; at++) {
        size_t block = atol(arguments[at]);
        double alone[3], both[3];
        input = malloc(block * ranks), output = malloc(block * ranks);
        phase(block, 5, 0, alone);
        int iterations = 0.3 / alone[0];
        iterations = iterations < 10 ? 10 : iterations > 1000 ? 1000 : iterations;
        phase(block, iterations, 0, alone);
        phase(block, iterations, alone[0], both);
        double overlap = 100 * (1 - (both[0] - both[1]) / alone[0]);
        if (rank == 0) printf("%zu %f %f %f\n", block, alone[0] * 1e6, overlap > 0 ? overlap : 0, both[2] * 1e6);
        free(input), free(output);
    }
    return MPI_Finalize();
}
