/* Calls that wait: timeouts, signals, threads and flow control. */
#include "cases.h"

#include <setjmp.h>
#include <sys/time.h>

static char byte;

static void meet_and_echo(struct end *end) { meet(), echo(end); }

static pthread_t start(void *(*work)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, argument) == 0);
    return thread;
}

static void time_out(struct end *end) {
    struct timeval time = {0, 20000};
    double began = seconds();
    CHECK(setsockopt(end->fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time) == 0);
    FAILS(read(end->fd, &byte, 1), EAGAIN);
    CHECK(poll(&(struct pollfd){end->fd, POLLIN, 0}, 1, 20) == 0);
    fd_set set = {0};
    FD_SET(end->fd, &set);
    CHECK(select(end->fd + 1, &set, NULL, NULL, &time) == 0 && !FD_ISSET(end->fd, &set));
    CHECK(time.tv_usec == 0 && seconds() - began > 0.05);
    FD_SET(end->fd, &set), FD_SET(60, &set), close(dup2(2, 60));
    FAILS(select(61, &set, NULL, NULL, &time), EBADF);
    CHECK(setsockopt(end->fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time) == 0);
    meet(), check_path(end, true);
}

/* Returns how many bytes it took. */
static uint64_t write_until_full(struct end *end) {
    uint8_t bytes[10000];
    for (uint64_t before = end->sent;;) {
        fill(bytes, sizeof bytes, end->sent);
        ssize_t count = write(end->fd, bytes, sizeof bytes);
        if (count < 0) {
            CHECK(errno == EAGAIN);
            return end->sent - before;
        }
        end->sent += count;
    }
}

static void fill_the_buffer(struct end *end) {
    struct timeval time = {0, 200000};
    const char *bound = getenv("WEFTLINK_STREAM_BUFFER");
    CHECK(setsockopt(end->fd, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof time) == 0);
    uint64_t taken = write_until_full(end);
    CHECK(!expects_fast_path() || taken <= (bound ? strtoul(bound, NULL, 10) : 4u * MIB));
    int set = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLOUT | EPOLLET};
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, end->fd, &event) == 0 && epoll_wait(set, &event, 1, 0) == 0);
    fcntl(end->fd, F_SETFL, O_NONBLOCK);
    meet();
    while (end->sent < 30 * MIB) {
        CHECK(epoll_wait(set, &event, 1, PATIENCE * 1000) == 1 && event.events == EPOLLOUT);
        uint8_t bytes[10000];
        for (ssize_t count = 0; count >= 0 && end->sent < 30 * MIB;) {
            size_t len = 30 * MIB - end->sent < sizeof bytes ? 30 * MIB - end->sent : sizeof bytes;
            fill(bytes, len, end->sent);
            count = write(end->fd, bytes, len);
            end->sent += count > 0 ? count : 0;
        }
    }
}

static void drain_the_buffer(struct end *end) { meet(), get(end, 30 * MIB), get_end_of_file(end); }

static void write_before_reading(struct end *end) { put(end, MIB), get(end, MIB); }

static volatile sig_atomic_t alarms;
static sigjmp_buf escape;

static void count_alarm(int signal) { alarms += signal == SIGALRM; }
static void jump_away(int signal) { siglongjmp(escape, signal); }

static void ring_every(int microseconds, void (*handler)(int), int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags}, installed;
    CHECK(sigaction(SIGALRM, &action, NULL) == 0 && sigaction(SIGALRM, NULL, &installed) == 0);
    CHECK(installed.sa_handler == handler && !(installed.sa_flags & SA_SIGINFO));
    setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static void be_interrupted(struct end *end) {
    int set = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, end->fd, &event) == 0);
    ring_every(3000, count_alarm, 0);
    FAILS(read(end->fd, &byte, 1), EINTR);
    ring_every(3000, count_alarm, SA_RESTART);
    FAILS(poll(&(struct pollfd){end->fd, POLLIN, 0}, 1, -1), EINTR);
    FAILS(epoll_wait(set, &event, 1, -1), EINTR);

    sigset_t blocked, open;
    sigemptyset(&blocked), sigaddset(&blocked, SIGALRM), sigprocmask(SIG_BLOCK, &blocked, &open);
    alarms = 0;
    FAILS(epoll_pwait(set, &event, 1, -1, &open), EINTR);
    CHECK(alarms > 0 && sigprocmask(SIG_SETMASK, &open, &blocked) == 0 && sigismember(&blocked, SIGALRM));

    if (sigsetjmp(escape, 1) == 0) {
        ring_every(3000, jump_away, 0);
        CHECK(read(end->fd, &byte, 1) && false);
    }
    ring_every(3000, count_alarm, SA_RESTART);
    meet();
    alarms = 0;
    check_path(end, true);
    CHECK(alarms > 0 && signal(SIGALRM, SIG_IGN) == count_alarm);
}

static void echo_late(struct end *end) { meet(), usleep(100000), echo(end); }

static int signalled_fd;

static void write_on_alarm(int signal) { alarms += signal && write(signalled_fd, "!", 1) == 1; }

static void write_from_a_handler(struct end *end) {
    signalled_fd = end->fd;
    ring_every(500, write_on_alarm, SA_RESTART);
    while (alarms < 200) CHECK(write(end->fd, "..", 2) == 2);
    ring_every(0, SIG_IGN, 0);
    CHECK(shutdown(end->fd, SHUT_WR) == 0);
    int heard;
    CHECK(recv(end->fd, &heard, sizeof heard, MSG_WAITALL) == sizeof heard && heard == alarms);
}

static void count_the_handlers_bytes(struct end *end) {
    int heard = 0;
    char bytes[4096];
    for (ssize_t count; (count = read(end->fd, bytes, sizeof bytes));)
        while (count--) heard += bytes[count] == '!';
    CHECK(write(end->fd, &heard, sizeof heard) == sizeof heard);
}

static void exit_at_once(int signal) { _exit(signal != SIGALRM); }

static void exit_from_within_malloc(struct end *end) {
    put(end, 1000);
    ring_every(2000, exit_at_once, 0);
    for (;;) {
        void *volatile block = malloc(100000);
        free(block);
    }
}

static void read_the_last_words(struct end *end) { get(end, 1000), get_end_of_file(end); }

/* The second message must not follow a part of the first. */
static void send_several(struct end *end) {
    static uint8_t bytes[20 * MIB];
    struct iovec pieces[] = {{bytes, sizeof bytes - 1}, {bytes, 1}};
    struct mmsghdr messages[] = {{.msg_hdr = {.msg_iov = pieces, .msg_iovlen = 1}},
                                 {.msg_hdr = {.msg_iov = pieces + 1, .msg_iovlen = 1}}};
    fill(bytes, sizeof bytes, 0);
    CHECK(sendmmsg(end->fd, messages, 2, MSG_DONTWAIT) == 1 && messages[0].msg_len > 2000);
    meet(), meet();
}

static void receive_several(struct end *end) {
    uint8_t bytes[2000];
    struct iovec pieces[] = {{bytes, 500}, {bytes + 500, 1500}};
    struct mmsghdr messages[] = {{.msg_hdr = {.msg_iov = pieces, .msg_iovlen = 1}},
                                 {.msg_hdr = {.msg_iov = pieces + 1, .msg_iovlen = 1}}};
    meet();
    CHECK(recvmmsg(end->fd, messages, 2, MSG_WAITALL, NULL) == 2 && matches(bytes, sizeof bytes, 0));
    meet();
}

static void *read_for_ever(void *end) { return get(end, 1), NULL; }

static void cancel_a_reader(struct end *end) {
    for (int pause = 0; pause < 3000; pause += 300) {
        void *outcome;
        pthread_t thread = start(read_for_ever, end);
        usleep(pause);
        CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &outcome) == 0);
        CHECK(outcome == PTHREAD_CANCELED);
    }
    meet(), check_path(end, true);
}

static void *read_megabytes(void *end) { return get(end, 20 * MIB), get_end_of_file(end), NULL; }

static void both_directions_at_once(struct end *end) {
    struct end reading = *end;
    pthread_t reader = start(read_megabytes, &reading);
    put(end, 20 * MIB);
    CHECK(shutdown(end->fd, SHUT_WR) == 0 && pthread_join(reader, NULL) == 0);
    CHECK(!expects_fast_path() || fast_bytes(end->fd).received >= 20 * MIB);
}

static void *read_the_end(void *end) { return get_end_of_file(end), NULL; }

static void shut_down_under_a_reader(struct end *end) {
    pthread_t reader = start(read_the_end, end);
    usleep(20000);
    CHECK(shutdown(end->fd, SHUT_RDWR) == 0 && pthread_join(reader, NULL) == 0);
}

enum { THREADS = 8, ROUNDS = 200 };

static void *converse(void *own_listener) {
    struct end end = {.fd = dial(own_listener ? *(int *)own_listener : listener)};
    warm_up(&end, true);
    for (int round = 0; round < ROUNDS; round++) check_path(&end, true);
    return close(end.fd), NULL;
}

static void many_clients(struct end *end) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) threads[i] = start(converse, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    put(end, 1);
}

static void *echo_until_the_end(void *fd) {
    char bytes[1000];
    for (ssize_t count; (count = read((intptr_t)fd, bytes, sizeof bytes));)
        CHECK(write((intptr_t)fd, bytes, count) == count);
    return NULL;
}

static void a_thread_for_each(struct end *end) {
    for (int i = 0; i < THREADS; i++) start(echo_until_the_end, (void *)(intptr_t)answer(listener));
    get(end, 1);
}

static int shared_set;

static void *serve_one_shots(void *unused) {
    static _Atomic int users[1024];
    char bytes[1000];
    for (struct epoll_event event; epoll_wait(shared_set, &event, 1, -1) == 1;) {
        int fd = event.data.fd;
        CHECK(users[fd]++ == 0);
        ssize_t count = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT);
        CHECK(count >= 0 && write(fd, bytes, count) == count);
        users[fd]--;
        event.events = EPOLLIN | EPOLLONESHOT;
        CHECK(count == 0 || epoll_ctl(shared_set, EPOLL_CTL_MOD, fd, &event) == 0);
    }
    CHECK(false);
    return unused;
}

/* They are waiting in the kernel when their sockets switch. */
static void threads_on_one_epoll(struct end *end) {
    shared_set = epoll_create1(0);
    for (int i = 0; i < 3; i++) start(serve_one_shots, NULL);
    for (int i = 0; i < THREADS; i++) {
        struct epoll_event event = {EPOLLIN | EPOLLONESHOT, {.fd = answer(listener)}};
        CHECK(epoll_ctl(shared_set, EPOLL_CTL_ADD, event.data.fd, &event) == 0);
    }
    get(end, 1);
}

static void within_one_process(struct end *end) {
    int own = listen_anywhere();
    pthread_t client = start(converse, &own);
    echo_until_the_end((void *)(intptr_t)answer(own));
    pthread_join(client, NULL);
    check_path(end, true);
}

static void connect_without_blocking(struct end *end) {
    struct sockaddr_in address, peer;
    CHECK(getsockname(listener, &address, &(socklen_t){sizeof address}) == 0);
    int set = epoll_create1(0), error = -1;
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET};
    *end = (struct end){.fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0)};
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, end->fd, &event) == 0);
    FAILS(connect(end->fd, &address, sizeof address), EINPROGRESS);
    CHECK(epoll_wait(set, &event, 1, -1) == 1 && event.events == EPOLLOUT);
    CHECK(getsockopt(end->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){4}) == 0 && error == 0);
    for (int fast_rounds = 0; fast_rounds < 100;) {
        put(end, 1);
        while (recv(end->fd, &byte, 1, 0) < 0) CHECK(epoll_wait(set, &event, 1, PATIENCE * 1000) == 1);
        fast_rounds += !expects_fast_path() || fast_bytes(end->fd).received > 0;
    }
    CHECK(getpeername(end->fd, &peer, &(socklen_t){sizeof peer}) == 0 && peer.sin_port == address.sin_port);
}

static void echo_one_more(struct end *end) {
    end->fd = answer(listener);
    echo_until_the_end((void *)(intptr_t)end->fd);
}

static long times_scheduled(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw + (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 10000;
}

/* One thread is in a read, and the other wakes once. */
static void idle(struct end *end) {
    pthread_t reader = start(read_for_ever, end);
    for (double until = seconds() + PATIENCE;;) {
        long before = times_scheduled();
        usleep(200000);
        if (times_scheduled() - before <= 3) break;
        CHECK(seconds() < until);
    }
    meet(), put(end, 1), pthread_join(reader, NULL);
}

const struct test_case waits[] = {
    {"timeouts", time_out, meet_and_echo},
    {"flow_control", drain_the_buffer, fill_the_buffer},
    {"writing_before_reading", write_before_reading, write_before_reading},
    {"signals", echo_late, be_interrupted},
    {"writing_from_a_handler", count_the_handlers_bytes, write_from_a_handler},
    {"exiting_from_a_handler", read_the_last_words, exit_from_within_malloc},
    {"several_messages", receive_several, send_several},
    {"cancelling", cancel_a_reader, meet_and_echo},
    {"both_directions_at_once", both_directions_at_once, both_directions_at_once},
    {"shutdown_under_a_reader", shut_down_under_a_reader, get_end_of_file},
    {"thread_for_each_connection", a_thread_for_each, many_clients},
    {"threads_on_one_epoll", threads_on_one_epoll, many_clients},
    {"within_one_process", within_one_process, echo},
    {"connecting_without_blocking", echo_one_more, connect_without_blocking},
    {"idle", idle, idle},
    {0},
};
