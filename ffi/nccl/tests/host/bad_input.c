/* Each mistake gives its code and logs its cause, and the plugin goes on working. */
#include <signal.h>
#include <string.h>

#include "host.h"

#define BAD(words, call) REFUSED(INVALID_ARGUMENT, words, call)

void bad_arguments_case(void) {
    char handle[HANDLE_BYTES];
    void *out, *comm = open_comm(context, device, 0), *garbage = &out;
    properties_v12 properties;
    BAD("null", net->devices(NULL));
    BAD("null", net_properties(0, NULL, 0));
    BAD("no device -1", net_properties(-1, &properties, 0));
    BAD("no device 99", net_listen(context, 99, handle, &out));
    BAD("null", net_listen(context, 0, NULL, &out));
    BAD("null", net_listen(context, 0, handle, NULL));
    BAD("null", net_connect(context, 0, NULL, &out));
    BAD("null", net_accept(NULL, &out));
    BAD("no listen comm", net_accept(comm, &out));
    BAD("no listen comm", net->closeListen(garbage));
    BAD("null", net->closeSend(NULL));
    BAD("comm of this plugin", rank ? net->closeSend(comm) : net->closeRecv(comm));
    if (version >= 11) {
        BAD("null", net_init(NULL, -1));
        BAD("traffic class", net_init(&out, 256));
        BAD("null", net_listen(NULL, 0, handle, &out));
        BAD("no context", net_finalize(garbage));
        BAD("no context", net_set_attributes(garbage));
    }

    buffer it = new_buffer(comm, 100), stale = new_buffer(comm, 100);
    free_buffer(comm, stale);
    BAD("null", net_register(NULL, it.data, 100, PTR_HOST, &out));
    BAD("null", net_register(comm, it.data, 100, PTR_HOST, NULL));
    BAD("no buffer of 100 bytes", net_register(comm, NULL, 100, PTR_HOST, &out));
    BAD("no buffer of", net_register(comm, it.data, (size_t)-1, PTR_HOST, &out));
    BAD("and not 3", net_register(comm, it.data, 100, 3, &out));
    BAD("not an open descriptor", net->regMrDmaBuf(comm, it.data, 100, PTR_CUDA, 0, 1 << 20, &out));
    BAD("no memory handle", net->deregMr(comm, stale.memory));
    BAD("null", net->deregMr(NULL, it.memory));
    forget_log();
    CHECK(net_register(comm, it.data, 100, PTR_CUDA, &out) != SUCCESS && !out && was_logged(LOG_WARN, "runtime"));

    void *data[2] = {it.data, it.data + 50}, *memories[2] = {it.memory, it.memory};
    size_t sizes[2] = {50, 51};
    int tags[2] = {3, 3}, narrow[2] = {50, 50}, done;
    if (rank == 0) {
        BAD("null", net_isend(NULL, it.data, 100, 3, it.memory, &out));
        BAD("null", net_isend(comm, it.data, 100, 3, it.memory, NULL));
        BAD("no buffer of 100 bytes", net_isend(comm, NULL, 100, 3, it.memory, &out));
        BAD("no buffer of", net_isend(comm, it.data, (size_t)-1, 3, it.memory, &out));
        BAD("bytes", net_isend(comm, it.data, (size_t)1 << 31, 3, NULL, &out));
        BAD("outside their registration", net_isend(comm, it.data + 1, 100, 3, it.memory, &out));
        BAD("no memory handle", net_isend(comm, it.data, 100, 3, stale.memory, &out));
        BAD("no receive comm", net_irecv(comm, 1, data, sizes, tags, memories, &out));
        BAD("no receive comm", net->iflush(comm, 1, data, narrow, memories, &out));
    } else {
        BAD("no receive comm", net_irecv(garbage, 1, data, sizes, tags, memories, &out));
        BAD("and not 0", net_irecv(comm, 0, data, sizes, tags, memories, &out));
        BAD("and not -1", net->iflush(comm, -1, data, narrow, memories, &out));
        BAD("and not 9", net->iflush(comm, 9, data, narrow, memories, &out));
        BAD("null", net_irecv(comm, 1, NULL, sizes, tags, memories, &out));
        BAD("null", net_irecv(comm, 1, data, NULL, tags, memories, &out));
        BAD("null", net_irecv(comm, 1, data, sizes, NULL, memories, &out));
        BAD("null", net_irecv(comm, 1, data, sizes, tags, memories, NULL));
        /* Its first slot is sound, and must not take the message below. */
        BAD("outside their registration", net_irecv(comm, 2, data, sizes, tags, memories, &out));
        BAD("no send comm", net_isend(comm, it.data, 100, 3, it.memory, &out));
    }
    CHECK(!out);
    void *request = rank ? post_receive(comm, it, 3) : post_send(comm, it, 10, 3);
    BAD("null", net->test(NULL, &done, NULL));
    BAD("null", net->test(request, NULL, NULL));
    BAD("no request", net->test((void *)1, &done, NULL));
    BAD("no request", net->test(comm, &done, NULL));
    OK(await(request, NULL));
    BAD("no request", net->test(request, &done, NULL));
    free_buffer(comm, it);
    close_comm(comm, 0);
    BAD("has been closed", rank ? net->closeRecv(comm) : net->closeSend(comm));
}

static result connect_in_vain(void *handle) {
    for (void *comm = NULL;;) {
        result code = net_connect(context, device, handle, &comm);
        CHECK(!comm);
        if (code != SUCCESS) return code;
    }
}

void bad_handles_case(void) {
    unsigned char handle[HANDLE_BYTES], damaged[HANDLE_BYTES];
    void *listener, *comm;
    for (int filling = 0; filling < 256; filling += 51) {
        memset(damaged, filling, sizeof damaged);
        BAD("not the ticket of a Weftlink listener", connect_in_vain(damaged));
    }
    OK(net_listen(context, device, handle, &listener));
    for (int i = 0; i < 64; i++) {
        memcpy(damaged, handle, sizeof handle);
        damaged[i] ^= 1;
        BAD("ticket", connect_in_vain(damaged));
    }
    BAD("no device 99", net_connect(context, 99, handle, &comm));
    /* The rest of a handle is the connector's, and garbage there does no harm. */
    fill(handle + 64, 64, 1);
    OK(net_connect(context, device, handle, &comm));
    OK(net->closeListen(listener));
    REFUSED(REMOTE_ERROR, "has been closed", connect_in_vain(handle));
}

void oversize_case(void) {
    const size_t sizes[] = {1, 5000, 600000};
    for (int i = 0; i < 3; i++) {
        void *comm = open_comm(context, device, 0), *request, *data = NULL;
        buffer it = new_buffer(comm, sizes[i] - rank), large = new_buffer(comm, sizes[i]);
        if (rank == 0) {
            meet();
            fill(it.data, it.bytes, 0);
            result code = await(post_send(comm, it, it.bytes, 0), NULL);
            /* A short send is over before anyone knows. */
            CHECK(code == SUCCESS || code == REMOTE_ERROR);
        } else {
            void *too_small = post_receive(comm, it, 0), *next = post_receive(comm, large, 0);
            meet();
            /* The message must not pass for that of the next receive. */
            REFUSED(INVALID_USAGE, "larger than its receive", await(i % 2 ? too_small : next, NULL));
            REFUSED(INVALID_USAGE, "larger than its receive", await(i % 2 ? next : too_small, NULL));
            REFUSED(INVALID_USAGE, "has failed", net_irecv(comm, 1, &data, (size_t[]){0}, (int[]){0}, &data, &request));
            CHECK(is_blank(it.data, it.bytes));
        }
        meet();
        free_buffer(comm, it);
        free_buffer(comm, large);
        close_comm(comm, 0);
    }
}

void death_case(void) {
    enum { BYTES = 600000 };
    char handle[HANDLE_BYTES];
    void *outward = open_comm(context, device, 0), *inward = open_comm(context, device, 1), *listener, *comm;
    void *unmatched = open_comm(context, device, 0);
    pass_message(outward, rank == 0, 1, 0);
    if (rank == 1) {
        OK(net_listen(context, device, handle, &listener));
        tell(handle, sizeof handle);
        hear(handle, 1);
        raise(SIGKILL);
    }
    hear(handle, sizeof handle);
    buffer source = new_buffer(outward, BYTES), target = new_buffer(inward, BYTES);
    void *send = post_send(outward, source, BYTES, 3), *receive = post_receive(inward, target, 0);
    OK(net_connect(context, device, handle, &comm));
    tell("", 1);
    REFUSED(REMOTE_ERROR, "a receive from 127.0.0.1", await(receive, NULL));
    CHECK(was_logged(LOG_WARN, "is gone"));
    REFUSED(REMOTE_ERROR, "a send to 127.0.0.1", await(send, NULL));
    REFUSED(REMOTE_ERROR, "is gone", net_isend(outward, source.data, 1, 0, source.memory, &send));
    /* A send that waits for its receive must not be told to try again for ever. */
    REFUSED(REMOTE_ERROR, "is gone", await(post_send(unmatched, source, 1, 0), NULL));
    close_comm(unmatched, 0);
    REFUSED(REMOTE_ERROR, "its process has ended", connect_in_vain(handle));
    free_buffer(outward, source);
    free_buffer(inward, target);
    close_comm(outward, 0);
    close_comm(inward, 1);
}
