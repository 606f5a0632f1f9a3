/* Every collective of MPI on integers. collectives_sample.rs makes the same calls with Weftlink, and
 * scripts/test-mpi compares what the two write. Usage: collectives_sample FOLDER */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_RANKS = 16, MOST = 20011 };

static int rank, ranks, size;
static int64_t *in, *out;
static FILE *file;

/* Small enough that no sum or product overflows, which MPI leaves undefined. */
static void reset(void) {
    for (int i = 0; i < size; i++) {
        in[i] = (int64_t)(((uint64_t)i * 2654435761u + (uint64_t)rank * 40503u) >> 7) % 15 - 7;
        out[i] = -99;
    }
}

/* Writes a hash of the whole output, so that a change outside the blocks shows too. */
static void record(const char *name, int count) {
    uint64_t hash = 0;
    for (int i = 0; i < size; i++) hash = hash * 1099511628211u + (uint64_t)out[i];
    fprintf(file, "%s %d: %lld %016llx\n", name, count, (long long)out[0], (unsigned long long)hash);
    reset();
}

/* Composes maps x -> ax + b, whose a and b are the halves of an element. It is not commutative. */
static void compose(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *count; i++) {
        uint64_t first = ((uint64_t *)left)[i], then = ((uint64_t *)right)[i];
        uint32_t a = (uint32_t)(first >> 32) * (uint32_t)(then >> 32);
        uint32_t b = (uint32_t)first * (uint32_t)(then >> 32) + (uint32_t)then;
        ((uint64_t *)right)[i] = (uint64_t)a << 32 | b;
    }
}

static int varying(int count, int from, int to) { return count * ((from + 2 * to + 1) % 3) / 2; }

static void sample(MPI_Comm comm, int n) {
    const MPI_Datatype type = MPI_INT64_T;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    const int root = ranks / 2;
    size = (n + 1) * ranks;
    reset();

    /* The blocks lie in reverse order, with gaps. Those of a reduce-scatter are packed. */
    int counts[MOST_RANKS], sent[MOST_RANKS], received[MOST_RANKS], places[MOST_RANKS];
    for (int r = 0; r < ranks; r++) {
        counts[r] = varying(n, r, 0);
        sent[r] = varying(n, rank, r);
        received[r] = varying(n, r, rank);
        places[r] = (ranks - 1 - r) * (n + 1);
    }
#define CALL(name, call) (call, record(name, n))
    for (int i = 0; i < n; i++) out[i] = in[i];
    CALL("broadcast", MPI_Bcast(out, n, type, root, comm));
    CALL("gather", MPI_Gather(in, n, type, out, n, type, root, comm));
    CALL("scatter", MPI_Scatter(in, n, type, out, n, type, root, comm));
    CALL("allgather", MPI_Allgather(in, n, type, out, n, type, comm));
    CALL("alltoall", MPI_Alltoall(in, n, type, out, n, type, comm));
    CALL("gatherv", MPI_Gatherv(in, counts[rank], type, out, counts, places, type, root, comm));
    CALL("scatterv", MPI_Scatterv(in, counts, places, type, out, counts[rank], type, root, comm));
    CALL("allgatherv", MPI_Allgatherv(in, counts[rank], type, out, counts, places, type, comm));
    CALL("alltoallv", MPI_Alltoallv(in, sent, places, type, out, received, places, type, comm));

    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_OP_NULL,
                    MPI_LAND, MPI_LOR, MPI_LXOR};
    MPI_Op_create(compose, 0, &ops[7]);
    for (int i = 0; i < 11; i++) {
        CALL("allreduce", MPI_Allreduce(in, out, n, type, ops[i], comm));
        CALL("reduce", MPI_Reduce(in, out, n, type, ops[i], root, comm));
        CALL("reduce-scatter", MPI_Reduce_scatter_block(in, out, n, type, ops[i], comm));
        CALL("reduce-scatterv", MPI_Reduce_scatter(in, out, counts, type, ops[i], comm));
        /* MPI passes on a logical value that is combined with nothing, and Weftlink makes it 0 or 1. */
        if (i > 7) continue;
        CALL("scan", MPI_Scan(in, out, n, type, ops[i], comm));
        MPI_Exscan(in, out, n, type, ops[i], comm);
        if (rank == 0) reset();
        record("exscan", n);
    }
    MPI_Op_free(&ops[7]);

    for (int most = 0; most < 2; most++) {
        int *pairs = (int *)out;
        for (int i = 0; i < n; i++) pairs[2 * i] = (int)in[i], pairs[2 * i + 1] = ranks - rank;
        CALL("location", MPI_Allreduce(MPI_IN_PLACE, out, n, MPI_2INT, most ? MPI_MAXLOC : MPI_MINLOC, comm));
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", argv[1], rank);
    in = malloc(sizeof *in * (MOST + 1) * ranks);
    out = malloc(sizeof *out * (MOST + 1) * ranks);
    if (ranks > MOST_RANKS || !in || !out || !(file = fopen(path, "w"))) MPI_Abort(MPI_COMM_WORLD, 1);

    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, ranks < 4 ? 0 : rank % 2, -rank, &half);
    const int counts[] = {0, 1, 37, MOST};
    for (int i = 0; i < 4; i++) sample(MPI_COMM_WORLD, counts[i]);
    sample(half, 5);
    return fclose(file) || MPI_Finalize();
}
