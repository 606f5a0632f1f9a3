/*
 * DPU-MPI's interface, on Weftlink's offload server. Build with
 *
 *     mpicc program.c $(pkg-config --cflags --libs weftlink-dpu)
 *
 * All that depends on the MPI is in this header. A call that fails prints its cause on stderr.
 */
#ifndef WEFTLINK_DPU_DPULIB_H
#define WEFTLINK_DPU_DPULIB_H

#include <mpi.h>
/* Programs for DPU-MPI have these from its header. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct weftlink_dpu DPUContext;

/* These are for the functions below, and not for programs. */
DPUContext *weftlink_dpu_init(const char *address, const char *port, int depth, int rank, int ranks,
                              int (*allgather)(const void *, void *, size_t, void *));
int weftlink_dpu_ialltoall(DPUContext *context, const void *send, size_t send_bytes, void *receive,
                           size_t receive_bytes, int ranks);
int weftlink_dpu_cookie(DPUContext *context, int index);
int weftlink_dpu_test(DPUContext *context, int cookie, int waits);
int weftlink_dpu_poll(DPUContext *context, int waits);
int weftlink_dpu_exit(DPUContext *context);

static inline int weftlink_dpu_allgather(const void *mine, void *all, size_t bytes, void *unused) {
    (void)unused;
    return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD) != MPI_SUCCESS;
}

/* Whether a type that has no gaps lists its bytes in the order of their addresses. */
static inline int weftlink_dpu_is_in_order(MPI_Datatype type, int size) {
    int integers, addresses, types, combiner, is_in_order, at;
    unsigned char *bytes;
    MPI_Type_get_envelope(type, &integers, &addresses, &types, &combiner);
    if (combiner == MPI_COMBINER_NAMED || size == 0) return 1;
    bytes = (unsigned char *)malloc(2 * (size_t)size);
    if (bytes == NULL) return 0;
    for (at = 0; at < size; at++) bytes[at] = (unsigned char)((uint32_t)at * 2654435761u >> 24);
    at = 0;
    is_in_order = MPI_Pack(bytes, 1, type, bytes + size, size, &at, MPI_COMM_SELF) == MPI_SUCCESS &&
                  memcmp(bytes, bytes + size, (size_t)size) == 0;
    free(bytes);
    return is_in_order;
}

/* Gives the bytes in so many elements, and returns 0; or prints why they cannot be offloaded. */
static inline int weftlink_dpu_bytes(const char *side, int count, MPI_Datatype type, size_t *bytes) {
    MPI_Aint lowest, extent, true_lowest, true_extent;
    int size;
    if (count < 0 || type == MPI_DATATYPE_NULL) {
        fprintf(stderr, "DPU_MPI_Ialltoall: the %s %s\n", side, count < 0 ? "count is negative" : "type is null");
        return 1;
    }
    MPI_Type_size(type, &size);
    MPI_Type_get_extent(type, &lowest, &extent);
    MPI_Type_get_true_extent(type, &true_lowest, &true_extent);
    if (size < 0 || extent != size || true_extent != size || true_lowest != 0 || !weftlink_dpu_is_in_order(type, size)) {
        fprintf(stderr, "DPU_MPI_Ialltoall: the %s type is not contiguous; pack the data first\n", side);
        return 1;
    }
    *bytes = (size_t)count * (size_t)size;
    return 0;
}

/* Every rank of MPI_COMM_WORLD calls it, with its own server. If any fails, all get NULL. */
static inline DPUContext *DPU_Init(const char *address, const char *port, int max_pending) {
    int has_started, has_ended, rank, ranks;
    MPI_Initialized(&has_started);
    MPI_Finalized(&has_ended);
    if (!has_started || has_ended) {
        fprintf(stderr, "DPU_Init: MPI is not running; call MPI_Init first\n");
        return NULL;
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    return weftlink_dpu_init(address, port, max_pending, rank, ranks, weftlink_dpu_allgather);
}

/* Starts an MPI_Alltoall on MPI_COMM_WORLD. Returns its index in the queue, or -1. */
static inline int DPU_MPI_Ialltoall(DPUContext *context, const void *send, int send_count, MPI_Datatype send_type,
                                    void *receive, int receive_count, MPI_Datatype receive_type, int ranks) {
    size_t sent, received;
    if (weftlink_dpu_bytes("receive", receive_count, receive_type, &received)) return -1;
    if (send == MPI_IN_PLACE) return weftlink_dpu_ialltoall(context, receive, received, receive, received, ranks);
    if (weftlink_dpu_bytes("send", send_count, send_type, &sent)) return -1;
    return weftlink_dpu_ialltoall(context, send, sent, receive, received, ranks);
}

/* The cookie of the job at an index, which is used like an MPI_Request; or -1. */
static inline int get_cookie(DPUContext *context, int index) { return weftlink_dpu_cookie(context, index); }

/* Returns the job's index, which is now free; -1 if it is pending; or -2. A failed job's index is free too. */
static inline int DPU_MPI_Test(DPUContext *context, int cookie) { return weftlink_dpu_test(context, cookie, 0); }

/* Waits for a job, and frees its index. Returns 0, or 1. */
static inline int DPU_MPI_Wait(DPUContext *context, int cookie) { return weftlink_dpu_test(context, cookie, 1) < 0; }

/* Returns the index of a job that has ended, once; -1 if there is none; or -2. A test or a wait frees it. */
static inline int DPU_MPI_Poll(DPUContext *context) { return weftlink_dpu_poll(context, 0); }

/* The same, but it sleeps for as long as any job is pending and none has ended. */
static inline int DPU_MPI_Longpoll(DPUContext *context) { return weftlink_dpu_poll(context, 1); }

/* Ends this rank's part at its server, and cancels what is pending. Returns 0, or 1. */
static inline int DPU_Exit(DPUContext *context) { return weftlink_dpu_exit(context); }

#ifdef __cplusplus
}
#endif

#endif
