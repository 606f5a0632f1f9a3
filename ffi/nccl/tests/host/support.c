/* Checks, the log, the side channel, buffers, and the loops that wait for the plugin. */
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "host.h"

int rank, side_channel, device;
const char *running = "start";
void *context;

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char warnings[8192], notes[8192];

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "FAILED: v%d, rank %d, %s: %s:%d: %s\n%s", version, rank, running, file, line, what, warnings);
    _exit(1);
}

void log_line(int level, unsigned long flags, const char *file, int line, const char *format, ...) {
    (void)line;
    CHECK(flags && file && (level == LOG_WARN || level == LOG_INFO));
    char text[1024], *log = level == LOG_WARN ? warnings : notes;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&log_lock);
    size_t used = strlen(log);
    snprintf(log + used, sizeof warnings - used, "%s\n", text);
    pthread_mutex_unlock(&log_lock);
}

void forget_log(void) {
    pthread_mutex_lock(&log_lock);
    *warnings = *notes = 0;
    pthread_mutex_unlock(&log_lock);
}

bool was_logged(int level, const char *words) {
    pthread_mutex_lock(&log_lock);
    bool found = strstr(level == LOG_WARN ? warnings : notes, words);
    pthread_mutex_unlock(&log_lock);
    return found;
}

size_t scaled(size_t full, size_t least) {
    const char *scale = getenv("WEFTLINK_TEST_SCALE");
    size_t less = full / (scale ? strtoul(scale, NULL, 10) : 1);
    return less > least ? less : least;
}

bool has_setting(const char *name, const char *value) { return getenv(name) && !strcmp(getenv(name), value); }

void tell(const void *data, size_t bytes) { CHECK(send(side_channel, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes); }
void hear(void *data, size_t bytes) { CHECK(recv(side_channel, data, bytes, MSG_WAITALL) == (ssize_t)bytes); }

void meet(void) {
    char word = 0;
    tell(&word, 1);
    hear(&word, 1);
}

enum { GUARD = 256 };

buffer new_buffer(void *comm, size_t bytes) {
    unsigned char *start = mmap(NULL, bytes + 2 * GUARD, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    memset(start, BLANK, bytes + 2 * GUARD);
    buffer it = {start + GUARD, bytes, NULL};
    OK(net_register(comm, it.data, bytes, PTR_HOST, &it.memory));
    CHECK(it.memory);
    return it;
}

void free_buffer(void *comm, buffer it) {
    if (it.memory) OK(net->deregMr(comm, it.memory));
    CHECK(is_blank(it.data - GUARD, GUARD) && is_blank(it.data + it.bytes, GUARD));
    CHECK(!munmap(it.data - GUARD, it.bytes + 2 * GUARD));
}

static unsigned char pattern(size_t index, unsigned seed) { return (index + (index >> 7) * 3 + (index >> 14) + seed * 11) & 0x7f; }

void fill(unsigned char *data, size_t bytes, unsigned seed) {
    for (size_t i = 0; i < bytes; i++) data[i] = pattern(i, seed);
}

bool holds(const unsigned char *data, size_t bytes, unsigned seed) {
    for (size_t i = 0; i < bytes; i++)
        if (data[i] != pattern(i, seed)) return false;
    return true;
}

bool is_blank(const unsigned char *data, size_t bytes) {
    return !bytes || (*data == BLANK && !memcmp(data, data + 1, bytes - 1));
}

/* A busy machine may have no other core for the peer. */
static void pause_briefly(unsigned tries) {
    if (tries > 200) usleep(100);
    else if (tries > 100) sched_yield();
}

void *await_connect(void *in, int on, void *handle) {
    void *comm = NULL;
    for (unsigned tries = 200; !comm; pause_briefly(tries++)) OK(net_connect(in, on, handle, &comm));
    return comm;
}

void *await_accept(void *listener) {
    void *comm = NULL;
    for (unsigned tries = 200; !comm; pause_briefly(tries++)) OK(net_accept(listener, &comm));
    return comm;
}

void *open_comm(void *in, int on, int sender) {
    char handle[HANDLE_BYTES];
    if (rank == sender) {
        hear(handle, sizeof handle);
        return await_connect(in, on, handle);
    }
    void *listener;
    OK(net_listen(in, on, handle, &listener));
    tell(handle, sizeof handle);
    void *comm = await_accept(listener);
    OK(net->closeListen(listener));
    return comm;
}

void close_comm(void *comm, int sender) { OK(rank == sender ? net->closeSend(comm) : net->closeRecv(comm)); }

void *post_send(void *comm, buffer from, size_t bytes, int tag) {
    void *request = NULL;
    for (unsigned tries = 0; !request; pause_briefly(tries++))
        OK(net_isend(comm, from.data, bytes, tag, from.memory, &request));
    return request;
}

void *post_receive(void *comm, buffer into, int tag) {
    /* NCCL's way to say that the completion is optional. */
    void *request = (void *)1, *data = into.data;
    OK(net_irecv(comm, 1, &data, &into.bytes, &tag, &into.memory, &request));
    CHECK(request && request != (void *)1);
    return request;
}

result await(void *request, int *sizes) {
    for (unsigned tries = 0;; pause_briefly(tries++)) {
        int done = -1;
        result code = net->test(request, &done, sizes);
        if (code != SUCCESS || done == 1) return code;
        CHECK(done == 0);
    }
}

void pass_message(void *comm, bool sends, size_t bytes, unsigned seed) {
    enum { SPARE = 1000 };
    buffer it = new_buffer(comm, sends ? bytes : bytes + SPARE);
    if (sends) fill(it.data, bytes, seed);
    int sizes[2] = {-1, -1};
    OK(await(sends ? post_send(comm, it, bytes, 3) : post_receive(comm, it, 3), sizes));
    CHECK(sizes[0] == (int)bytes && sizes[1] == -1 && holds(it.data, bytes, seed));
    CHECK(sends || is_blank(it.data + bytes, SPARE));
    free_buffer(comm, it);
}
