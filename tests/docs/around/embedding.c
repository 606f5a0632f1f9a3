#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <weftlink.h>

// block: clusters.md#embedding

static void check(weftlink_comm *comm, int rank, int ranks) {
    assert(weftlink_rank(comm) == rank && weftlink_size(comm) == ranks);
    assert(weftlink_barrier(comm) == WEFTLINK_OK && weftlink_finish(comm) == WEFTLINK_OK);
}

int main(void) {
    MPI_Comm mpi_comm = MPI_COMM_WORLD;
    weftlink_comm *comm;
    int rank, ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(mpi_comm, &rank);
    MPI_Comm_size(mpi_comm, &ranks);
    {
        // block: clusters.md#embedding/2
        check(comm, rank, ranks);
    }
    {
        // block: clusters.md#embedding/3
        check(comm, rank, ranks);
    }
    puts("passed");
    return MPI_Finalize();
}
