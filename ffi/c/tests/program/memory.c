/* Windows, the allocator, and the memory of GPUs. */
#include "checks.h"

void windows(void) {
    weftlink_window *window;
    weftlink_request request;
    uint64_t earlier, words[2] = {0};
    size_t bytes;
    OK(weftlink_window_create(comm, 32 + 8 * rank, &window));
    OK(weftlink_window_bytes(window, next, &bytes));
    CHECK(bytes == 32u + 8 * next);
    OK(weftlink_fetch_add(window, rank + 1, 0, 0, &earlier));
    OK(weftlink_compare_swap(window, 0, 7, next, 8, &earlier));
    CHECK(earlier == 0);
    OK(weftlink_put(window, "1234", 4, next, 16));
    OK(weftlink_start_put(window, "567", 4, next, 20, &request));
    OK(weftlink_wait(comm, &request, NULL));
    OK(weftlink_flush(window, next));
    OK(weftlink_barrier(comm));

    OK(weftlink_get(window, words, 16, 0, 0));
    CHECK(words[0] == ranks * (ranks + 1u) / 2 && words[1] == 7);
    OK(weftlink_start_get(window, words, 8, previous, 16, &request));
    OK(weftlink_wait(comm, &request, NULL));
    CHECK(!strcmp((char *)words, "1234567"));
    BAD(weftlink_put(window, words, 16, 0, 17), "outside the 32-byte window");
    BAD(weftlink_fetch_add(window, 1, 0, 4, &earlier), "multiple of 8");
    BAD(weftlink_flush(NULL, 0), "window is NULL");
    FAILS(weftlink_get(window, words, 8, ranks, 0), WEFTLINK_ERROR_RANK, "out of range");
    OK(weftlink_barrier(comm));
    OK(weftlink_window_free(window));
}

void host_memory(void) {
    void *memory;
    weftlink_vendor vendor = -1;
    uint32_t ordinal;
    OK(weftlink_allocate(10, &memory));
    OK(weftlink_copy(memory, "abc", 3));
    OK(weftlink_locate(memory, &vendor, &ordinal));
    CHECK(vendor == WEFTLINK_HOST && !strcmp(memory, "abc"));
    BAD(weftlink_copy((char *)memory + 1, memory, 2), "overlap");
    OK(weftlink_free(memory));
    BAD(weftlink_free(memory), "has been freed");
    BAD(weftlink_allocate_on_gpu(WEFTLINK_HOST, 0, 1, &memory), "neither");
    CHECK(weftlink_allocate((size_t)1 << 60, &memory) != WEFTLINK_OK && !memory);
    /* Either the runtime is missing, or it has no such GPU. */
    CHECK(weftlink_allocate_on_gpu(WEFTLINK_ROCM, 9999, 1, &memory) != WEFTLINK_OK && !memory);
    CHECK(strstr(weftlink_last_error(), "ROCm") != NULL);
}

void device_memory(weftlink_vendor vendor) {
    enum { COUNT = 200000, BYTES = COUNT * sizeof(int32_t) };
    int32_t *host = calloc(COUNT, sizeof *host), *first, *second;
    weftlink_vendor found;
    uint32_t gpus, ordinal;
    weftlink_request request;
    weftlink_window *window;
    OK(weftlink_count_gpus(vendor, &gpus));
    OK(weftlink_allocate_on_gpu(vendor, gpus - 1, BYTES, (void **)&first));
    OK(weftlink_allocate_on_gpu(vendor, gpus - 1, BYTES, (void **)&second));
    OK(weftlink_locate(first + 5, &found, &ordinal));
    CHECK(found == vendor && ordinal == gpus - 1);
    host[COUNT - 1] = rank + 1;
    OK(weftlink_copy(first, host, BYTES));

    OK(weftlink_start_send(comm, first, BYTES, next, 1, &request));
    OK(weftlink_recv(comm, second, BYTES, previous, 1, NULL));
    OK(weftlink_wait(comm, &request, NULL));
    OK(weftlink_allreduce(comm, second, first, COUNT, WEFTLINK_I32, WEFTLINK_SUM));
    OK(weftlink_window_create(comm, BYTES, &window));
    OK(weftlink_put(window, first, BYTES, next, 0));
    OK(weftlink_flush(window, next));
    OK(weftlink_get(window, second, BYTES, next, 0));
    weftlink_collective greatest = {.size = sizeof greatest, .kind = WEFTLINK_ALLREDUCE, .input = second, .output = host,
                                    .count = COUNT, .data_type = WEFTLINK_I32, .op = WEFTLINK_MAX};
    OK(weftlink_run(comm, &greatest));
    CHECK(host[0] == 0 && host[COUNT - 1] == ranks * (ranks + 1) / 2);

    BAD(weftlink_send(comm, first, 64 << 20, next, 1), "runs past");
    BAD(weftlink_broadcast(comm, first, 64 << 20, 0), "runs past");
    OK(weftlink_barrier(comm));
    OK(weftlink_window_free(window));
    OK(weftlink_free(first));
    OK(weftlink_free(second));
    free(host);
}
