/* Device memory, from whichever libcuda.so.1 the loader finds. */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "host.h"

static void *driver;

static void *find(const char *name) {
    void *function = dlsym(driver, name);
    if (!function) fail(__FILE__, __LINE__, name);
    return function;
}

#define CUDA(name, types, ...) CHECK(((int(*) types)find(#name))(__VA_ARGS__) == 0)

void gpu_case(void) {
    enum { BYTES = 3 << 20, DMA_BUF_FD = 1 };
    void *cuda_context;
    CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
    CUDA(cuInit, (unsigned), 0);
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), &cuda_context, 0);
    CUDA(cuCtxSetCurrent, (void *), cuda_context);
    /* NCCL starts CUDA before the plugin. */
    OK(net_finalize(context));
    OK(net_init(&context, -1));
    properties_v12 properties;
    OK(net_properties(device, &properties, 0));
    bool is_offered = has_setting("WEFTLINK_NCCL_GPU_BUFFERS", "on");
    CHECK(properties.ptrSupport == (is_offered ? PTR_HOST | PTR_CUDA | PTR_DMABUF : PTR_HOST));

    void *comm = open_comm(context, device, 0), *request;
    unsigned char *copy = malloc(BYTES);
    REFUSED(INVALID_ARGUMENT, "regMr", net_register(comm, copy, BYTES, PTR_CUDA, &request));
    /* Registered by pointer, by dma-buf, and not at all. */
    for (int way = 0; way < 3; way++) {
        /* A dma-buf is of whole pages. */
        size_t page = sysconf(_SC_PAGESIZE);
        unsigned char *allocation;
        CUDA(cuMemAlloc_v2, (unsigned char **, size_t), &allocation, BYTES + page);
        buffer it = {allocation + -(uintptr_t)allocation % page, BYTES, NULL};
        if (way == 0) OK(net_register(comm, it.data, BYTES, PTR_CUDA, &it.memory));
        if (way == 1) {
            int file;
            CUDA(cuMemGetHandleForAddressRange, (int *, void *, size_t, int, unsigned long long), &file, it.data,
                 BYTES, DMA_BUF_FD, 0);
            OK(net->regMrDmaBuf(comm, it.data, BYTES, PTR_CUDA, 0, file, &it.memory));
            CHECK(!close(file));
        }
        for (size_t bytes = 3; bytes <= BYTES; bytes *= 32) {
            int size;
            fill(copy, bytes, bytes + rank);
            CUDA(cuMemcpyHtoD_v2, (void *, void *, size_t), it.data, copy, bytes);
            OK(await(rank ? post_receive(comm, it, 0) : post_send(comm, it, bytes, 0), &size));
            void *data = it.data;
            if (rank == 1) OK(net->iflush(comm, 1, &data, &size, &it.memory, &request));
            if (rank == 1 && request) OK(await(request, NULL));
            CUDA(cuMemcpyDtoH_v2, (void *, void *, size_t), copy, it.data, bytes);
            CHECK(size == (int)bytes && holds(copy, bytes, bytes));
        }
        if (way < 2) {
            /* It is freed with a request in flight. */
            void *doomed = open_comm(context, device, 0);
            request = rank ? post_receive(doomed, it, 0) : post_send(doomed, it, BYTES, 0);
            OK(net->deregMr(doomed, it.memory));
            CUDA(cuMemFree_v2, (void *), allocation);
            pass_message(comm, rank == 0, 100, 0);
            close_comm(doomed, 0);
        } else {
            CUDA(cuMemFree_v2, (void *), allocation);
        }
    }
    free(copy);
    close_comm(comm, 0);
}
