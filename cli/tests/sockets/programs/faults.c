/* Deaths, calls that no library sees, and shortages. A stream must never be silently cut short. */
#include "cases.h"

#include <sys/stat.h>

enum { SENT = 50000 };

/* Reads all that comes, and returns 0 for end of file, or else the error. */
static int read_to_the_end(struct end *end) {
    uint8_t bytes[5000];
    ssize_t count;
    for (; (count = read(end->fd, bytes, sizeof bytes)) > 0; end->received += count)
        CHECK(matches(bytes, count, end->received));
    return count < 0 ? errno : 0;
}

/* All of the bytes and then either ending, or some and then a reset. */
static void check_ending(struct end *end, uint64_t sent, bool may_lose_some) {
    int error = read_to_the_end(end);
    CHECK(error == 0 || error == ECONNRESET);
    CHECK(end->received == sent || (may_lose_some && error));
}

static void reap(void) {
    CHECK(waitpid(second_process, NULL, 0) == second_process);
    second_process = 0;
}

static void send_and_die(struct end *end) { put(end, SENT), raise(SIGKILL); }

static void outlive(struct end *end) {
    reap();
    check_ending(end, SENT, getenv("WEFTLINK_BACKEND"));
    EVENTUALLY(send(end->fd, "", 1, MSG_NOSIGNAL) < 0);
    CHECK(errno == EPIPE || errno == ECONNRESET);
}

static void die_unread(struct end *end) { usleep(50000), get(end, 1), raise(SIGKILL); }

static void write_to_the_dying(struct end *end) {
    static uint8_t bytes[64 * KIB];
    fill(bytes, 1, end->sent);
    while (send(end->fd, bytes, sizeof bytes, MSG_NOSIGNAL) > 0) {}
    CHECK(errno == EPIPE || errno == ECONNRESET);
    reap();
}

static void send_and_exit(struct end *end) { put(end, 2 * MIB), _exit(0); }

static void read_after_the_exit(struct end *end) {
    join(second_process), second_process = 0;
    get(end, 2 * MIB), get_end_of_file(end);
}

static void send_and_close(struct end *end) { put(end, SENT), close(end->fd), meet(); }

static void escape_too_late(struct end *end) {
    meet();
    EVENTUALLY(poll(&(struct pollfd){end->fd, POLLRDHUP, 0}, 1, 0) == 1);
    splice(end->fd, NULL, -1, NULL, 0, 0);
    check_ending(end, SENT, true);
}

static void send_and_stop(struct end *end) { put(end, SENT), raise(SIGSTOP); }

static void escape_from_the_stopped(struct end *end) {
    CHECK(waitpid(second_process, NULL, WUNTRACED) == second_process);
    splice(end->fd, NULL, -1, NULL, 0, 0);
    kill(second_process, SIGCONT);
    check_ending(end, SENT, true);
}

/* The child tells the other end how it has fared, since its own parent cannot. */
static void leave_an_orphan(struct end *end) {
    meet();
    pid_t parent = getpid();
    if (fork() > 0) raise(SIGKILL);
    EVENTUALLY(getppid() != parent);
    check_ending(end, SENT, true);
    meet();
}

static void feed_an_orphan(struct end *end) {
    put(end, SENT), meet(), reap();
    close(end->fd), meet();
}

static void write_unseen(struct end *end) {
    uint8_t bytes[10];
    meet(), put(end, 100);
    fill(bytes, sizeof bytes, end->sent);
    end->sent += raw_call(SYS_write, end->fd, (long)bytes, sizeof bytes);
    meet();
}

static void read_the_unseen(struct end *end) { meet(), meet(), check_ending(end, 110, true); }

static void close_unseen(struct end *end) {
    put(end, 100);
    CHECK(raw_call(SYS_close, end->fd, 0, 0) == 0);
    meet();
}

static void notice_the_close(struct end *end) { check_ending(end, 100, getenv("WEFTLINK_BACKEND")), meet(); }

static void stay_on_tcp(struct end *end) {
    for (int round = 0; round < 200; round++) check_path(end, false), usleep(100);
    CHECK(shutdown(end->fd, SHUT_WR) == 0);
}

static void answer_on_tcp(struct end *end) {
    *end = (struct end){.fd = answer(listener)};
    stay_on_tcp(end);
}

static void only_raw_calls(struct end *end) {
    char bytes[1000];
    end->fd = dial(listener);
    for (long count; (count = raw_call(SYS_read, end->fd, (long)bytes, sizeof bytes));)
        CHECK(raw_call(SYS_write, end->fd, (long)bytes, count) == count);
}

static bool has_one_thread(void) {
    struct stat status;
    return stat("/proc/self/task", &status) == 0 && status.st_nlink == 3;
}

/* In a child, which has none of the library's threads to begin with. */
static void give_up_on_a_plain_peer(struct end *end) {
    pid_t child = fork_child();
    if (child > 0) return join(child);
    *end = (struct end){.fd = answer(listener)};
    for (int round = 0; round < 100; round++) check_path(end, false);
    EVENTUALLY((check_path(end, false), has_one_thread()));
    stay_on_tcp(end), exit(0);
}

static void raw_calls_at_first(struct end *end) {
    uint8_t bytes[1000];
    *end = (struct end){dial(listener), 1000, 1000};
    CHECK(raw_call(SYS_read, end->fd, (long)bytes, 1000) == 1000);
    CHECK(raw_call(SYS_write, end->fd, (long)bytes, 1000) == 1000);
    for (int round = 1; round < 200; round++) echo(end);
}

static void with_no_descriptor_left(struct end *end) {
    *end = (struct end){.fd = dial(listener)};
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}) == 0);
    while (dup(2) >= 0) {}
    for (int round = 0; round < 200; round++) echo(end);
}

static void come_and_go(struct end *end) {
    for (int i = 0; i < 60; i++) {
        pid_t child = fork_child();
        if (child == 0) {
            *end = (struct end){.fd = dial(listener)};
            warm_up(end, false);
            i % 2 ? exit(0) : raise(SIGKILL);
        }
        waitpid(child, NULL, 0);
    }
}

static int low_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 200; fd++) count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

static void serve_many_processes(struct end *end) {
    int before = low_descriptors();
    for (int i = 0; i < 60; i++) {
        *end = (struct end){.fd = answer(listener)};
        char is_done = 0;
        /* A client that is killed may take its last byte along. */
        while (!is_done) {
            struct fast_bytes counts = fast_bytes(end->fd);
            is_done = !expects_fast_path() || (counts.sent > 0 && counts.received > 0);
            CHECK(write(end->fd, &is_done, 1) == 1 && (read(end->fd, &(char){0}, 1) == 1 || is_done));
        }
        close(end->fd);
    }
    EVENTUALLY(low_descriptors() <= before);
}

const struct test_case faults[] = {
    {"killed_sender", outlive, send_and_die},
    {"killed_reader", write_to_the_dying, die_unread},
    {"exit_without_close", read_after_the_exit, send_and_exit},
    {"escape_after_the_peer_has_closed", escape_too_late, send_and_close},
    {"slow_escape_from_a_stopped_peer", escape_from_the_stopped, send_and_stop},
    {"child_of_a_killed_parent", feed_an_orphan, leave_an_orphan},
    {"unseen_write", read_the_unseen, write_unseen},
    {"slow_unseen_close", notice_the_close, close_unseen},
    {"many_processes", serve_many_processes, come_and_go},
    {"only_raw_calls", answer_on_tcp, only_raw_calls},
    {"plain_peer_costs_no_thread", give_up_on_a_plain_peer, only_raw_calls},
    {"raw_calls_at_first", answer_on_tcp, raw_calls_at_first},
    {"no_descriptor_left", answer_on_tcp, with_no_descriptor_left},
    {0},
};
