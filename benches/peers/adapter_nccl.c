/* Two ranks' messages through the NCCL plugin, and all else through the C library. */
#define lib_start library_start
#define lib_finish library_finish
#define lib_barrier library_barrier
#define lib_send library_send
#define lib_recv library_recv
#define lib_send_window library_send_window
#define lib_recv_window library_recv_window
#include "adapter_weftlink.c"
#undef lib_start
#undef lib_finish
#undef lib_barrier
#undef lib_send
#undef lib_recv
#undef lib_send_window
#undef lib_recv_window

#include "../../ffi/nccl/tests/host/abi.h"

extern const net_v12 ncclNetPlugin_v12;
static const net_v12 *const net = &ncclNetPlugin_v12;
static void *context, *outward, *inward;

/* NCCL registers a buffer once and uses it often. These last from one barrier to the next. */
static struct { const void *data; size_t bytes; void *memory; } registered[8];
static int registrations;

/* The plugin has printed the cause. */
static void need(result code) {
    if (code != SUCCESS) exit(1);
}

void lib_start(int *rank, int *ranks) {
    library_start(rank, ranks);
    if (*ranks != 2) exit(2);
    char ours[HANDLE_BYTES], both[2][HANDLE_BYTES];
    void *listener;
    need(net->init(&context, 0, NULL, NULL, NULL));
    need(net->listen(context, 0, ours, &listener));
    lib_allgather(ours, both, sizeof ours);
    while (!outward || !inward) {
        if (!outward) need(net->connect(context, 0, both[!*rank], &outward, NULL));
        if (!inward) need(net->accept(listener, &inward, NULL));
    }
    need(net->closeListen(listener));
}

void lib_finish(void) {
    need(net->finalize(context));
    library_finish();
}

void lib_barrier(void) {
    while (registrations) need(net->deregMr(outward, registered[--registrations].memory));
    library_barrier();
}

static void *memory_of(const void *data, size_t bytes) {
    int i = 0;
    while (i < registrations && (registered[i].data != data || registered[i].bytes != bytes)) i++;
    if (i == registrations) {
        if (++registrations > 8) abort();
        registered[i].data = data;
        registered[i].bytes = bytes;
        need(net->regMr(outward, (void *)data, bytes, PTR_HOST, &registered[i].memory));
    }
    return registered[i].memory;
}

static void wait_for(void **requests, int count) {
    for (int i = 0; i < count; i++)
        for (int done = 0; !done;) need(net->test(requests[i], &done, NULL));
}

void lib_send_window(const void *data, size_t bytes, int count, int peer) {
    (void)peer;
    void *requests[64], *memory = memory_of(data, bytes * count);
    for (int i = 0; i < count; i++)
        do need(net->isend(outward, (char *)data + i * bytes, bytes, 0, memory, NULL, &requests[i]));
        while (!requests[i]);
    wait_for(requests, count);
}

void lib_recv_window(void *data, size_t bytes, int count, int peer) {
    (void)peer;
    void *requests[64], *memory = memory_of(data, bytes * count);
    for (int i = 0, tag = 0; i < count; i++) {
        void *block = (char *)data + i * bytes;
        need(net->irecv(inward, 1, &block, &bytes, &tag, &memory, NULL, &requests[i]));
    }
    wait_for(requests, count);
}

void lib_send(const void *data, size_t bytes, int peer) { lib_send_window(data, bytes, 1, peer); }

void lib_recv(void *data, size_t bytes, int peer) { lib_recv_window(data, bytes, 1, peer); }
