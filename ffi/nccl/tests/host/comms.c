/* Making comms, closing them, and using them from several threads. */
#include <dirent.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host.h"

void connecting_case(void) {
    enum { CONNECTIONS = 3 };
    char handle[HANDLE_BYTES + 1], unused[HANDLE_BYTES];
    void *listener, *idle, *comm = &comm, *comms[CONNECTIONS];
    if (rank == 1) {
        handle[HANDLE_BYTES] = 42;
        OK(net_listen(context, device, handle, &listener));
        OK(net_listen(context, device, unused, &idle));
        CHECK(handle[HANDLE_BYTES] == 42);
        OK(net_accept(listener, &comm));
        CHECK(!comm);
        tell(handle, HANDLE_BYTES);
        meet();
        for (int i = 0; i < CONNECTIONS; i++) comms[i] = await_accept(listener);
        OK(net_accept(listener, &comm));
        CHECK(!comm);
        OK(net->closeListen(listener));
        OK(net->closeListen(idle));
    } else {
        hear(handle, HANDLE_BYTES);
        /* The peer makes no call meanwhile. The state must travel with the bytes of the handle. */
        char *moving = memcpy(malloc(HANDLE_BYTES), handle, HANDLE_BYTES);
        for (int i = 0; i < 20; i++) {
            OK(net_connect(context, device, moving, &comm));
            CHECK(!comm);
            char *old = moving;
            moving = memcpy(malloc(HANDLE_BYTES), old, HANDLE_BYTES);
            free(old);
        }
        meet();
        comms[0] = await_connect(context, device, moving);
        comms[1] = await_connect(context, device, moving);
        comms[2] = await_connect(context, device, handle);
        free(moving);
    }
    char route[64];
    snprintf(route, sizeof route, "127.0.0.1 by %s", getenv("WEFTLINK_BACKEND") ? getenv("WEFTLINK_BACKEND") : "shm");
    CHECK(was_logged(LOG_INFO, route));
    /* Which of the connections the listener gives first is open, so each says which it is. */
    int seen = 0;
    for (int i = 0; i < CONNECTIONS; i++) {
        buffer it = new_buffer(comms[i], CONNECTIONS);
        int size;
        OK(await(rank ? post_receive(comms[i], it, 0) : post_send(comms[i], it, i, 0), &size));
        seen |= 1 << size;
        free_buffer(comms[i], it);
    }
    CHECK(seen == (1 << CONNECTIONS) - 1);
    for (int i = 0; i < CONNECTIONS; i++) close_comm(comms[i], 0);
}

static void talk_to_oneself(void *from, void *to, size_t bytes) {
    char handle[HANDLE_BYTES];
    void *listener, *sender = NULL, *receiver = NULL;
    OK(net_listen(to, device, handle, &listener));
    while (!sender || !receiver) {
        if (!sender) OK(net_connect(from, device, handle, &sender));
        if (!receiver) OK(net_accept(listener, &receiver));
    }
    buffer source = new_buffer(sender, bytes), target = new_buffer(receiver, bytes);
    fill(source.data, bytes, 9);
    void *requests[] = {NULL, post_receive(receiver, target, -1)};
    for (int done; !requests[0];) {
        OK(net->test(requests[1], &done, NULL));
        OK(net_isend(sender, source.data, bytes, -1, source.memory, &requests[0]));
    }
    for (int done[2] = {0, 0}; !done[0] || !done[1];)
        for (int i = 0; i < 2; i++)
            if (!done[i]) OK(net->test(requests[i], &done[i], NULL));
    CHECK(holds(target.data, bytes, 9));
    free_buffer(sender, source);
    free_buffer(receiver, target);
    OK(net->closeRecv(receiver));
    OK(net->closeSend(sender));
    OK(net->closeListen(listener));
}

void one_thread_case(void) {
    if (rank == 1) return;
    talk_to_oneself(context, context, 400000);
    if (version < 11) return;
    void *other;
    OK(net_init(&other, -1));
    talk_to_oneself(context, other, 400000);
    OK(net_finalize(other));
}

static int open_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

void many_comms_case(void) {
    enum { MOST = 200 };
    size_t count = scaled(MOST, 12);
    void *comms[MOST];
    comms[0] = open_comm(context, device, 0);
    pass_message(comms[0], rank == 0, 1, 0);
    int before = open_descriptors();
    for (size_t i = 1; i < count; i++) comms[i] = open_comm(context, device, i % 2);
    /* They share the peer's links, of which some may have been on their way. */
    CHECK(open_descriptors() <= before + 8);
    for (size_t i = count; i--;) pass_message(comms[i], rank == (int)i % 2, 100 + i, i);
    for (size_t i = 0; i < count; i++) close_comm(comms[i], i % 2);
}

void closing_case(void) {
    enum { IN_FLIGHT = 6 };
    size_t bytes = scaled(1 << 20, 300000);
    void *lasting = open_comm(context, device, 0);
    /* By bits: which rank closes, whether it deregisters first, and whether anything has moved. */
    for (int way = 0; way < 8; way++) {
        void *comm = open_comm(context, device, 0), *requests[IN_FLIGHT + 1];
        buffer buffers[IN_FLIGHT + 1];
        bool closes = rank == (way & 1);
        /* The other rank has one more request, which nothing can ever match. */
        int count = IN_FLIGHT + !closes, done = 0;
        for (int i = 0; i < count; i++) {
            buffers[i] = new_buffer(comm, bytes);
            requests[i] = rank ? post_receive(comm, buffers[i], 0) : post_send(comm, buffers[i], bytes, 0);
        }
        if (!closes) {
            REFUSED(REMOTE_ERROR, "127.0.0.1", await(requests[IN_FLIGHT], NULL));
        } else if (way & 4) {
            OK(await(requests[0], NULL));
        }
        if (way & 2)
            for (int i = 0; i < count; i++) free_buffer(comm, buffers[i]);
        close_comm(comm, 0);
        REFUSED(INVALID_ARGUMENT, "no request", net->test(requests[1], &done, NULL));
        if (!(way & 2))
            for (int i = 0; i < count; i++) free_buffer(lasting, buffers[i]);
        meet();
    }
    close_comm(lasting, 0);

    /* What was sent before the close still arrives, and then nothing more. */
    void *comm = open_comm(context, device, 0);
    if (rank == 0) {
        pass_message(comm, true, 100, 1);
    } else {
        buffer it = new_buffer(comm, 100);
        void *first = post_receive(comm, it, 3), *second = post_receive(comm, it, 3);
        REFUSED(REMOTE_ERROR, "has closed the connection", await(second, NULL));
        OK(await(first, NULL));
        CHECK(holds(it.data, 100, 1));
        free_buffer(comm, it);
    }
    close_comm(comm, 0);
    if (version < 11) return;

    /* A context can end with everything open. */
    void *other, *listener;
    char handle[HANDLE_BYTES];
    OK(net_init(&other, -1));
    comm = open_comm(other, device, 0);
    buffer it = new_buffer(comm, bytes);
    void *request = rank ? post_receive(comm, it, 1) : post_send(comm, it, bytes, 1), *pending;
    if (rank == 1) request = post_receive(comm, (buffer){NULL, 0, NULL}, 1);
    OK(net_listen(other, device, handle, &listener));
    OK(net_connect(other, device, handle, &pending));
    if (rank == 1) REFUSED(REMOTE_ERROR, "127.0.0.1", await(request, NULL));
    OK(net_finalize(other));
    REFUSED(INVALID_ARGUMENT, "no listen comm", net->closeListen(listener));
    REFUSED(INVALID_ARGUMENT, "no context", net_finalize(other));
    it.memory = NULL;
    free_buffer(comm, it);
}

static atomic_int streams;

static void *stream(void *comm) {
    static const size_t sizes[] = {0, 8, 5000, 300000};
    for (unsigned i = 0; i < scaled(120, 8); i++) pass_message(comm, rank == 0, sizes[i % 4], i);
    streams--;
    return NULL;
}

void threads_case(void) {
    enum { THREADS = 3 };
    void *other = context, *comms[THREADS];
    if (version >= 11) OK(net_init(&other, -1));
    pthread_t threads[THREADS];
    streams = THREADS;
    for (int i = 0; i < THREADS; i++) comms[i] = open_comm(i ? context : other, device, 0);
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, stream, comms[i]));
    for (bool ours = false, theirs = false; !ours || !theirs;) {
        for (int i = 0; i < THREADS; i++) free_buffer(comms[i], new_buffer(comms[i], 4096));
        void *passing = open_comm(context, device, 1);
        pass_message(passing, rank == 1, 64, 0);
        close_comm(passing, 1);
        ours = !streams;
        tell(&ours, 1);
        hear(&theirs, 1);
    }
    for (int i = 0; i < THREADS; i++) {
        CHECK(!pthread_join(threads[i], NULL));
        close_comm(comms[i], 0);
    }
    if (version >= 11) OK(net_finalize(other));
}

static bool has_attendant(void) {
    DIR *folder = opendir("/proc/self/task");
    bool found = false;
    for (struct dirent *task; (task = readdir(folder));) {
        char path[300], name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "r");
        found |= file && fgets(name, sizeof name, file) && !strcmp(name, "weftlink-nccl\n");
        if (file) fclose(file);
    }
    closedir(folder);
    return found;
}

/* The plugin's thread serves a peer while NCCL makes no call. */
void absence_case(void) {
    if (has_setting("WEFTLINK_NCCL_THREAD", "off")) {
        CHECK(!has_attendant());
        return;
    }
    enum { BYTES = 600000 };
    void *comm = open_comm(context, device, 0);
    buffer it = new_buffer(comm, BYTES);
    if (rank == 0) {
        fill(it.data, BYTES, 4);
        void *request = post_send(comm, it, BYTES, 3);
        meet();
        CHECK(has_attendant());
        OK(await(request, NULL));
    } else {
        pass_message(comm, false, BYTES, 4);
        meet();
    }
    free_buffer(comm, it);
    close_comm(comm, 0);
}
