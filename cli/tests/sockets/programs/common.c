#include "common.h"

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

bool expects_fast_path(void) { return getenv("EXPECT_FAST_PATH"); }

struct fast_bytes fast_bytes(int fd) {
    struct fast_bytes counts = {0};
    getsockopt(fd, 0x574c, 1, &counts, &(socklen_t){sizeof counts});
    return counts;
}

static uint8_t byte_at(uint64_t offset) { return offset * 0x9e3779b97f4a7c15u >> 56; }

void fill(uint8_t *bytes, size_t len, uint64_t offset) {
    for (size_t i = 0; i < len; i++) bytes[i] = byte_at(offset + i);
}

bool matches(const uint8_t *bytes, size_t len, uint64_t offset) {
    for (size_t i = 0; i < len; i++)
        if (bytes[i] != byte_at(offset + i)) return false;
    return true;
}

void put(struct end *end, size_t len) {
    uint8_t bytes[70000];
    while (len > 0) {
        size_t part = len < sizeof bytes ? len : sizeof bytes;
        fill(bytes, part, end->sent);
        ssize_t count = write(end->fd, bytes, part);
        CHECK(count > 0);
        end->sent += count, len -= count;
    }
}

void get(struct end *end, size_t len) {
    uint8_t bytes[90000];
    while (len > 0) {
        ssize_t count = read(end->fd, bytes, len < sizeof bytes ? len : sizeof bytes);
        CHECK(count > 0);
        CHECK(matches(bytes, count, end->received));
        end->received += count, len -= count;
    }
}

void get_end_of_file(struct end *end) { CHECK(read(end->fd, &(char){0}, 1) == 0); }

int listen_anywhere(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(bind(fd, &address, sizeof address) == 0);
    CHECK(listen(fd, 4096) == 0);
    return fd;
}

int dial(int listener) {
    struct sockaddr_in address;
    socklen_t len = sizeof address;
    CHECK(getsockname(listener, &address, &len) == 0);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(fd, &address, len) == 0);
    no_delay(fd);
    return fd;
}

int answer(int listener) {
    int fd = accept4(listener, NULL, NULL, 0);
    no_delay(fd);
    return fd;
}

void no_delay(int fd) { CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0); }

void warm_up(struct end *end, bool leads) {
    for (double until = seconds() + PATIENCE;;) {
        struct fast_bytes counts = fast_bytes(end->fd);
        char is_done = !expects_fast_path() || (counts.sent > 0 && counts.received > 0);
        CHECK(seconds() < until);
        if (leads) CHECK(write(end->fd, &is_done, 1) == 1);
        CHECK(read(end->fd, &is_done, 1) == 1);
        if (!leads) CHECK(write(end->fd, &is_done, 1) == 1);
        if (is_done) return;
    }
}

pid_t fork_child(void) {
    fflush(stdout);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

void join(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}
