/* Sends, grouped receives, tags, and the memory that they use. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "host.h"

void sizes_case(void) {
    const size_t sizes[] = {0, 1, 0, 63, 4096, 8065, 32769, 128 << 10, (256 << 10) + 1, scaled(9000001, 700001)};
    void *comm = open_comm(context, device, 0);
    for (unsigned i = 0; i < sizeof sizes / sizeof *sizes; i++) pass_message(comm, rank == 0, sizes[i], i);
    /* An empty buffer needs no address, and no buffer needs a registration. */
    unsigned char plain[3] = {rank, rank, rank};
    buffer none = {NULL, 0, NULL}, unregistered = {plain, 3, NULL};
    OK(await(rank ? post_receive(comm, none, 0) : post_send(comm, none, 0, 0), NULL));
    OK(await(rank ? post_receive(comm, unregistered, 0) : post_send(comm, unregistered, 2, 0), NULL));
    CHECK(plain[0] == 0 && plain[1] == 0 && plain[2] == rank);
    if (rank == 1) {
        void *data = plain, *memory = NULL, *request = (void *)1;
        OK(net->iflush(comm, 1, &data, (int[]){2}, &memory, &request));
        CHECK(!request);
    }
    close_comm(comm, 0);
}

/* Prints each rank's request, to be looked for in a trace. */
void label_case(void) {
    void *comm = open_comm(context, device, 0);
    buffer it = new_buffer(comm, 777);
    void *request = rank ? post_receive(comm, it, 0) : post_send(comm, it, 777, 0);
    printf("%s %p\n", rank ? "recv_begin" : "send_begin", request);
    OK(await(request, NULL));
    free_buffer(comm, it);
    close_comm(comm, 0);
}

/* Posts a group whose slots are consecutive parts of a buffer, from the slot `first`. */
static void *post_group(void *comm, buffer all, size_t slot_bytes, size_t first, int n, int *tags) {
    void *data[MAX_GROUP], *memories[MAX_GROUP], *request = NULL;
    size_t sizes[MAX_GROUP];
    for (int i = 0; i < n; i++) {
        data[i] = all.data + (first + i) * slot_bytes;
        sizes[i] = slot_bytes;
        memories[i] = all.memory;
    }
    OK(net_irecv(comm, n, data, sizes, tags, memories, &request));
    CHECK(request);
    return request;
}

static void *send_slot(void *comm, buffer all, size_t slot_bytes, size_t slot, size_t bytes, int tag) {
    buffer part = {all.data + slot * slot_bytes, slot_bytes, all.memory};
    fill(part.data, bytes, slot);
    return post_send(comm, part, bytes, tag);
}

static bool slot_holds(buffer all, size_t slot_bytes, size_t slot, size_t bytes) {
    unsigned char *data = all.data + slot * slot_bytes;
    return holds(data, bytes, slot) && is_blank(data + bytes, slot_bytes - bytes);
}

void depth_case(void) {
    enum { SENDS = MAX_REQUESTS * MAX_GROUP };
    size_t slot_bytes = scaled(40000, 2000);
#define BYTES_OF(slot) ((slot) * 7919 % (slot_bytes + 1))
    void *comm = open_comm(context, device, 0), *requests[SENDS];
    for (int turn = 0; turn < 2; turn++) {
        buffer all = new_buffer(comm, SENDS * slot_bytes);
        for (size_t i = 0; rank == 1 && i < MAX_REQUESTS; i++)
            requests[i] = post_group(comm, all, slot_bytes, i * MAX_GROUP, MAX_GROUP, (int[]){0, 1, 2, 3, 4, 5, 6, 7});
        /* The sends of a group come in the reverse order of its slots. */
        for (size_t i = 0; rank == 0 && i < SENDS; i++)
            requests[i ^ 7] = send_slot(comm, all, slot_bytes, i ^ 7, BYTES_OF(i ^ 7), (i ^ 7) % MAX_GROUP);

        size_t count = rank ? MAX_REQUESTS : SENDS, per_request = rank ? MAX_GROUP : 1;
        for (size_t tested = 0; tested < count; tested++) {
            size_t i = (count - 1 + tested * 13) % count;
            int sizes[MAX_GROUP];
            OK(await(requests[i], sizes));
            for (size_t j = 0, slot = i * per_request; j < per_request; j++, slot++)
                CHECK(sizes[j] == (int)BYTES_OF(slot) && slot_holds(all, slot_bytes, slot, BYTES_OF(slot)));
        }
        free_buffer(comm, all);
    }

    /* A comm that is full says to try again. */
    void *data = NULL, *request = rank ? &data : post_send(comm, (buffer){NULL, 0, NULL}, 0, 1);
    int posted = 0;
    for (; request; posted++) {
        CHECK(posted < 5000);
        OK(rank ? net_irecv(comm, 1, &data, (size_t[]){0}, (int[]){1}, &data, &request)
                : net_isend(comm, NULL, 0, 1, NULL, &request));
    }
    CHECK(posted >= (rank ? MAX_REQUESTS : SENDS));
    meet();
    close_comm(comm, 0);
}

static void check_has_to_wait(void *comm, int tag) {
    for (int i = 0; i < 100; i++) {
        void *request = &request;
        OK(net_isend(comm, NULL, 0, tag, NULL, &request));
        CHECK(!request);
    }
}

void tags_case(void) {
    enum { SLOTS = 6, LONG = 300000 };
    const size_t bytes[SLOTS] = {10, LONG, 0, LONG - 1, 50, 60};
    void *comm = open_comm(context, device, 0), *requests[SLOTS];
    buffer all = new_buffer(comm, SLOTS * LONG);
    if (rank == 0) {
        check_has_to_wait(comm, 7);
        meet();
        /* Each is followed by a tag that has no free slot in the oldest group. */
        const int order[SLOTS] = {1, 0, 2, 3, 4, 5}, tags[SLOTS] = {7, -2, 7, 9, 7, 9};
        const int waiting[SLOTS] = {9, -2, -2, 9, 7, 7};
        for (int i = 0; i < SLOTS; i++) {
            int slot = order[i];
            requests[slot] = send_slot(comm, all, LONG, slot, bytes[slot], tags[slot]);
            check_has_to_wait(comm, waiting[i]);
        }
        for (int slot = 0; slot < SLOTS; slot++) OK(await(requests[slot], NULL));
    } else {
        int sizes[SLOTS];
        meet();
        requests[0] = post_group(comm, all, LONG, 0, 3, (int[]){7, -2, 7});
        requests[1] = post_group(comm, all, LONG, 3, 2, (int[]){9, 7});
        OK(await(post_group(comm, all, LONG, 5, 1, (int[]){9}), sizes + 5));
        OK(await(requests[1], sizes + 3));
        OK(await(requests[0], sizes));
        for (int slot = 0; slot < SLOTS; slot++)
            CHECK(sizes[slot] == (int)bytes[slot] && slot_holds(all, LONG, slot, bytes[slot]));
    }
    free_buffer(comm, all);

    /* Two sends run ahead with the last tag, and their slots then turn out to be in groups. */
    all = new_buffer(comm, 4 * 10);
    for (int slot = 1; rank == 0 && slot <= 2; slot++) requests[slot] = send_slot(comm, all, 10, slot, 10, 9);
    meet();
    for (int group = 0; rank == 1 && group < 2; group++)
        requests[group] = post_group(comm, all, 10, 2 * group, 2, group ? (int[]){9, 5} : (int[]){4, 9});
    if (rank == 0) requests[0] = send_slot(comm, all, 10, 0, 10, 4);
    if (rank == 0) requests[3] = send_slot(comm, all, 10, 3, 10, 5);
    for (int i = 0; i < (rank ? 2 : 4); i++) OK(await(requests[i], NULL));
    for (int slot = 0; slot < 4; slot++) CHECK(slot_holds(all, 10, slot, 10));
    free_buffer(comm, all);
    close_comm(comm, 0);
}

/* Plays a GPU under the LL protocols, which takes each line as soon as it is there. */
void lines_case(void) {
    enum { LINE = 128, TAKEN = 0xee };
    size_t bytes = scaled(4 << 20, 1 << 19), lines = bytes / LINE;
    void *comm = open_comm(context, device, 0);
    if (rank == 0) {
        pass_message(comm, true, bytes, 5);
        close_comm(comm, 0);
        return;
    }
    /* Elsewhere a thread, the kernel or a NIC is writing while we look, and one copy may store a byte twice. */
    bool only_calls_write = has_setting("WEFTLINK_BACKEND", "shm") && has_setting("WEFTLINK_NCCL_THREAD", "off");
    unsigned char *expected = malloc(bytes);
    bool *is_taken = calloc(lines, sizeof *is_taken);
    fill(expected, bytes, 5);
    buffer it = new_buffer(comm, bytes);
    void *request = post_receive(comm, it, 3);
    for (int done = 0; !done;) {
        OK(net->test(request, &done, NULL));
        for (size_t i = 0; only_calls_write && i < lines; i++) {
            unsigned char *line = it.data + i * LINE;
            if (is_taken[i]) continue;
            if ((is_taken[i] = !memcmp(line, expected + i * LINE, LINE))) memset(line, TAKEN, LINE);
            else CHECK(is_blank(line, LINE));
        }
    }
    if (only_calls_write) memset(expected, TAKEN, bytes);
    CHECK(!memcmp(it.data, expected, bytes));
    free(expected);
    free(is_taken);
    free_buffer(comm, it);
    close_comm(comm, 0);
}

void registrations_case(void) {
    enum { BYTES = 600000, START = 4097 };
    void *comm = open_comm(context, device, 0), *other = open_comm(context, device, 0), *inner, *same;
    buffer it = new_buffer(other, BYTES);
    OK(net_register(comm, it.data + START, BYTES - START, PTR_HOST, &inner));
    OK(net_register(comm, it.data, BYTES, PTR_HOST, &same));
    if (rank == 0) fill(it.data, BYTES, 1);
    /* A handle serves other comms, and ranges that overlap come and go without harm. */
    void *request = rank ? post_receive(comm, it, 0) : post_send(comm, it, BYTES, 0);
    OK(net->deregMr(comm, same));
    OK(await(request, NULL));
    CHECK(holds(it.data, BYTES, 1));
    OK(net->deregMr(other, it.memory));
    it.memory = NULL;
    buffer part = {it.data + START, BYTES - START, inner};
    if (rank == 0) fill(part.data, part.bytes, 2);
    OK(await(rank ? post_receive(comm, part, 0) : post_send(comm, part, part.bytes, 0), NULL));
    CHECK(holds(part.data, part.bytes, 2));
    OK(net->deregMr(comm, inner));
    free_buffer(comm, it);

    int file = memfd_create("dma-buf", MFD_CLOEXEC);
    CHECK(file >= 0 && !ftruncate(file, BYTES));
    buffer mapped = {mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), BYTES, NULL};
    OK(net->regMrDmaBuf(comm, mapped.data, BYTES, PTR_HOST, 0, file, &mapped.memory));
    CHECK(!close(file));
    if (rank == 0) fill(mapped.data, BYTES, 3);
    OK(await(rank ? post_receive(comm, mapped, 0) : post_send(comm, mapped, BYTES, 0), NULL));
    CHECK(holds(mapped.data, BYTES, 3));
    OK(net->deregMr(comm, mapped.memory));
    CHECK(!munmap(mapped.data, BYTES));
    close_comm(other, 0);
    close_comm(comm, 0);
}
