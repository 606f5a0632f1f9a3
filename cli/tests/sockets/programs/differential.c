/* differential FIRST_SEED SEEDS: prints what seeded random socket calls give.
 *
 * Two agents hold the ends of some connections, and make the calls that a third process draws. The
 * output must be the same with and without the library. After each call the director waits until its
 * effect has reached the other end, as any network takes time.
 */
#include "common.h"

enum { CONNECTIONS = 2, STEPS = 150, LONGEST = 40000, MOST_UNREAD = 48000, PIPE = CONNECTIONS };

#define CALLS(X)                                                                                  \
    X(WRITE) X(SEND) X(SENDTO) X(WRITEV) X(SENDMSG) X(SENDMMSG) X(SENDFILE)                       \
    X(READ) X(READ_CHK) X(READV) X(RECV) X(RECV_CHK) X(RECVFROM) X(RECVMSG)                       \
    X(POLL) X(PPOLL) X(SELECT) X(EPOLL_WAIT) X(EPOLL_CTL) X(UNREAD) X(ERROR) X(OPTIONS) X(BLOCK)  \
    X(DUP) X(SHUTDOWN) X(CLOSE) X(ESCAPE) X(FILL_PIPE) X(OPEN) X(AWAIT_BYTES) X(AWAIT_EVENT) X(FINISH)
#define AS_VALUE(name) name,
#define AS_TEXT(name) #name,
enum call { CALLS(AS_VALUE) };
static const char *const names[] = {CALLS(AS_TEXT)};

struct order {
    enum call call;
    int connection, len, flags;
};

struct result {
    long value;
    int error, signals;
    /* For each connection, and the pipe. */
    int ready[CONNECTIONS + 1];
};

ssize_t __read_chk(int, void *, size_t, size_t);
ssize_t __recv_chk(int, void *, size_t, size_t, int);

/* The agent. */

static int side, listener, set, ordinary[2], file;
static struct end ends[CONNECTIONS];
/* An agent registers the first descriptor of each end, and uses the latest duplicate for all else. */
static int registered[CONNECTIONS];
static uint8_t buffer[LONGEST];
static volatile sig_atomic_t broken_pipes;

static void on_broken_pipe(int signal) { broken_pipes += signal == SIGPIPE; }

static long send_some(struct end *end, struct order order) {
    int fd = end->fd, len = order.len, cut = len / 3;
    struct iovec pieces[] = {{buffer, cut}, {NULL, 0}, {buffer + cut, len - cut}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 3};
    struct mmsghdr several = {.msg_hdr = message};
    off_t offset = 0;
    fill(buffer, len, end->sent);
    switch (order.call) {
    case WRITE: return write(fd, buffer, len);
    case SEND: return send(fd, buffer, len, order.flags);
    case SENDTO: return sendto(fd, buffer, len, order.flags, NULL, 0);
    case WRITEV: return writev(fd, pieces, 3);
    case SENDMSG: return sendmsg(fd, &message, order.flags);
    case SENDMMSG: return sendmmsg(fd, &several, 1, order.flags) < 0 ? -1 : (long)several.msg_len;
    default:
        CHECK(ftruncate(file, 0) == 0 && pwrite(file, buffer, len, 0) == len);
        CHECK(lseek(file, 0, SEEK_SET) == 0);
        long count = sendfile(fd, file, len % 2 ? &offset : NULL, len + 5);
        CHECK(offset + lseek(file, 0, SEEK_CUR) == (count < 0 ? 0 : count));
        return count;
    }
}

static long receive_some(int fd, struct order order, int *extra) {
    int len = order.len, cut = len / 3;
    struct iovec pieces[] = {{buffer, cut}, {NULL, 0}, {buffer + cut, len - cut}};
    char name[32], control[64];
    struct msghdr message = {name, sizeof name, pieces, 3, control, sizeof control, -1};
    socklen_t name_len = sizeof name;
    long count;
    switch (order.call) {
    case READ: return read(fd, buffer, len);
    case READ_CHK: return __read_chk(fd, buffer, len, sizeof buffer);
    case READV: return readv(fd, pieces, 3);
    case RECV: return recv(fd, buffer, len, order.flags);
    case RECV_CHK: return __recv_chk(fd, buffer, len, sizeof buffer, order.flags);
    case RECVFROM:
        count = recvfrom(fd, buffer, len, order.flags, (struct sockaddr *)name, &name_len);
        extra[0] = name_len;
        return count;
    default:
        count = recvmsg(fd, &message, order.flags);
        extra[0] = message.msg_namelen, extra[1] = message.msg_controllen, extra[2] = message.msg_flags;
        return count;
    }
}

static int descriptor(int index) { return index == PIPE ? ordinary[0] : ends[index].fd; }

/* `len` is the timeout, and `flags` the events of interest. */
static long ask_readiness(struct order order, int *ready) {
    struct pollfd polled[CONNECTIONS + 1];
    struct epoll_event events[8];
    fd_set sets[3] = {0};
    const int ways[] = {POLLIN, POLLOUT, POLLPRI};
    for (int i = 0; i <= PIPE; i++) {
        bool is_asked = order.len == 0 || i == order.connection;
        polled[i] = (struct pollfd){is_asked ? descriptor(i) : -1, order.flags, -1};
        for (int way = 0; way < 3; way++)
            if (polled[i].fd >= 0 && order.flags & ways[way]) FD_SET(polled[i].fd, &sets[way]);
    }
    long count;
    switch (order.call) {
    case SELECT:
        count = select(FD_SETSIZE, sets, sets + 1, sets + 2, &(struct timeval){order.len, 0});
        for (int i = 0; i <= PIPE; i++)
            for (int way = 0; way < 3; way++)
                if (polled[i].fd >= 0 && FD_ISSET(polled[i].fd, &sets[way])) ready[i] |= ways[way];
        return count;
    case EPOLL_WAIT:
        count = epoll_wait(set, events, COUNT(events), 0);
        for (int i = 0; i < count; i++) ready[events[i].data.u64] += events[i].events;
        return count < 0 ? -1 : 0;
    case POLL: count = poll(polled, COUNT(polled), order.len * 1000); break;
    default: count = ppoll(polled, COUNT(polled), &(struct timespec){order.len, 0}, NULL);
    }
    for (int i = 0; i <= PIPE; i++) ready[i] = polled[i].revents;
    return count;
}

static void close_end(int index) {
    if (ends[index].fd != registered[index]) close(registered[index]);
    close(ends[index].fd);
    ends[index].fd = registered[index] = -1;
}

/* Each of these has the connection return to TCP, and changes nothing else. */
static void escape(int fd, int how) {
    if (how % 3 == 0) {
        dprintf(fd, "%s", "");
    } else if (how % 3 == 1) {
        splice(fd, NULL, ordinary[1], NULL, 0, SPLICE_F_NONBLOCK);
    } else {
        pid_t child = fork_child();
        if (child == 0) _exit(ioctl(fd, FIONREAD, &(int){0}));
        join(child);
    }
}

static int unread(int fd) {
    int count;
    return ioctl(fd, FIONREAD, &count) < 0 ? -1 : count;
}

static long obey(struct order order, int *ready) {
    struct end *end = &ends[order.connection];
    int fd = end->fd, value = 0;
    long count;
    switch (order.call) {
    case WRITE ... SENDFILE:
        count = send_some(end, order);
        end->sent += count > 0 ? count : 0;
        return count;
    case READ ... RECVMSG:
        count = receive_some(fd, order, ready);
        CHECK(count <= 0 || order.flags & MSG_TRUNC || matches(buffer, count, end->received));
        end->received += count > 0 && !(order.flags & MSG_PEEK) ? count : 0;
        return count;
    case POLL ... EPOLL_WAIT: return ask_readiness(order, ready);
    case EPOLL_CTL:
        return epoll_ctl(set, order.len, registered[order.connection],
                         &(struct epoll_event){order.flags, {.u64 = order.connection}});
    case UNREAD: return unread(fd);
    case ERROR: return getsockopt(fd, SOL_SOCKET, SO_ERROR, &value, &(socklen_t){4}) < 0 ? -1 : value;
    case OPTIONS:
        setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &order.flags, sizeof(int));
        getsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &ready[0], &(socklen_t){4});
        return fcntl(fd, F_GETFL);
    case BLOCK:
        value = !order.flags;
        return order.len % 2 ? ioctl(fd, FIONBIO, &value) : fcntl(fd, F_SETFL, value ? O_NONBLOCK : 0);
    case DUP:
        if (fd < 0) return dup(fd);
        value = 100 + 2 * order.connection;
        end->fd = order.len % 3 == 0   ? dup(fd)
                  : order.len % 3 == 1 ? fcntl(fd, F_DUPFD_CLOEXEC, 200)
                                       : dup2(fd, value + (fd == value));
        return fd == registered[order.connection] ? 0 : close(fd);
    case SHUTDOWN: return shutdown(fd, order.flags);
    case CLOSE:
        if (order.flags) setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, 8);
        return close_end(order.connection), 0;
    case ESCAPE: return escape(fd, order.len), 0;
    case FILL_PIPE: return order.flags ? write(ordinary[1], "", 1) : read(ordinary[0], buffer, 100);
    case OPEN:
        *end = (struct end){.fd = side ? answer(listener) : dial(listener)};
        registered[order.connection] = end->fd;
        if (order.flags) warm_up(end, side);
        return 0;
    case AWAIT_BYTES: EVENTUALLY(unread(fd) == order.len); return 0;
    case AWAIT_EVENT: return poll(&(struct pollfd){fd, order.flags, 0}, 1, PATIENCE * 1000);
    default:
        for (int i = 0; i < CONNECTIONS; i++) close_end(i);
        return 0;
    }
}

static void act(int orders) {
    struct order order;
    signal(SIGPIPE, on_broken_pipe);
    set = epoll_create1(0), file = open(".", O_TMPFILE | O_RDWR, 0600);
    CHECK(file >= 0 && pipe2(ordinary, O_NONBLOCK) == 0);
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, ordinary[0], &(struct epoll_event){EPOLLIN, {.u64 = PIPE}}) == 0);
    while (read(orders, &order, sizeof order) == sizeof order) {
        struct result result = {0};
        broken_pipes = 0;
        result.value = obey(order, result.ready);
        result.error = result.value < 0 ? errno : 0, result.signals = broken_pipes;
        CHECK(write(orders, &result, sizeof result) == sizeof result);
    }
    exit(0);
}

/* The director, which knows enough of each end to draw no call that would wait for ever. */

static struct model {
    int unread, events;
    bool is_open, blocks, has_shut_read, has_shut_write, is_edge_due;
} models[2][CONNECTIONS];
/* Nothing but bytes has happened to it since it switched, so every edge is foreseeable. */
static bool is_calm[CONNECTIONS];
static int agents[2];
static uint64_t state;

static int below(int bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

static void start(int agent, struct order order) {
    CHECK(write(agents[agent], &order, sizeof order) == sizeof order);
}

static struct result collect(int agent) {
    struct result result;
    CHECK(poll(&(struct pollfd){agents[agent], POLLIN, 0}, 1, 2 * PATIENCE * 1000) == 1);
    CHECK(read(agents[agent], &result, sizeof result) == sizeof result);
    return result;
}

static struct result ask(int agent, struct order order) { return start(agent, order), collect(agent); }

static struct result print(int agent, struct order order, struct result result) {
    printf("%c%d %s(%d, %#x) = %ld, errno %d, signals %d, [%#x %#x %#x]\n", "ab"[agent],
           order.connection, names[order.call], order.len, order.flags, result.value, result.error,
           result.signals, result.ready[0], result.ready[1], result.ready[2]);
    return result;
}

static struct result call(int agent, struct order order) { return print(agent, order, ask(agent, order)); }

static void await(int agent, int connection, enum call what, int value) {
    if (models[agent][connection].is_open)
        CHECK(ask(agent, (struct order){what, connection, value, value}).value == (what == AWAIT_EVENT));
}

static int draw_length(void) { return below((int[]){2, 100, 100, 5000, LONGEST}[below(5)]); }

static void step_send(int agent, int connection) {
    struct model *own = &models[agent][connection], *other = &models[!agent][connection];
    struct order order = {WRITE + below(SENDFILE + 1), connection, draw_length(), 0};
    order.flags = (below(2) ? MSG_NOSIGNAL : 0) | (below(2) ? MSG_DONTWAIT : 0);
    if (other->unread + order.len > MOST_UNREAD) order.len = 0;
    long count = call(agent, order).value;
    if (count <= 0) return;
    if (!other->is_open || (other->has_shut_read && other->has_shut_write)) {
        await(agent, connection, AWAIT_EVENT, POLLHUP);
        await(!agent, connection, AWAIT_EVENT, POLLERR);
        own->has_shut_write = true;
        return;
    }
    other->is_edge_due |= other->events & EPOLLIN;
    await(!agent, connection, AWAIT_BYTES, other->unread += count);
}

static void step_receive(int agent, int connection) {
    struct model *own = &models[agent][connection], *other = &models[!agent][connection];
    struct order order = {READ + below(RECVMSG - READ + 1), connection, draw_length(), 0};
    const int flags[] = {MSG_PEEK, MSG_WAITALL, MSG_DONTWAIT, MSG_TRUNC};
    for (size_t i = 0; order.call >= RECV && i < COUNT(flags); i++) order.flags |= below(4) ? 0 : flags[i];
    int needed = order.flags & MSG_WAITALL && order.len ? order.len : 1;
    bool is_over = !own->is_open || own->has_shut_read || other->has_shut_write || !other->is_open;
    if (own->blocks && own->unread < needed && !is_over && !(order.flags & MSG_DONTWAIT)) {
        /* It will wait, so the other end sends what it lacks. */
        start(agent, order);
        usleep(below(2) * 300);
        struct order lacking = {WRITE, connection, needed - own->unread, 0};
        CHECK(call(!agent, lacking).value == lacking.len);
        own->unread = needed, own->is_edge_due = false;
        is_calm[connection] = false;
    } else {
        start(agent, order);
    }
    long count = print(agent, order, collect(agent)).value;
    own->unread -= count > 0 && !(order.flags & MSG_PEEK) ? count : 0;
    if (own->unread > 0) await(agent, connection, AWAIT_BYTES, own->unread);
    own->is_edge_due &= own->unread > 0;
}

static void step_poll(int agent, int connection) {
    struct model *own = &models[agent][connection], *other = &models[!agent][connection];
    struct order order = {POLL + below(3), connection, 0, 0};
    const int events[] = {POLLIN, POLLOUT, POLLRDHUP, POLLPRI, POLLRDNORM, POLLWRNORM};
    for (size_t i = 0; i < COUNT(events); i++) order.flags |= below(2) ? 0 : events[i];
    if (below(2) || own->unread || !own->is_open || !other->is_open || other->has_shut_write ||
        own->has_shut_read) {
        call(agent, order);
        return;
    }
    order.len = PATIENCE, order.flags = POLLIN;
    start(agent, order);
    usleep(below(2) * 300);
    own->unread += call(!agent, (struct order){WRITE, connection, 1, 0}).value;
    own->is_edge_due |= own->events & EPOLLIN;
    print(agent, order, collect(agent));
}

static void step_epoll_wait(int agent) {
    struct order order = {.call = EPOLL_WAIT};
    struct result result = ask(agent, order);
    for (int i = 0; i < CONNECTIONS; i++) {
        /* epoll may report an edge that nothing has called for. */
        struct model *model = &models[agent][i];
        if (model->events & EPOLLET && !model->is_edge_due && !is_calm[i]) result.ready[i] = -1;
        model->is_edge_due = false;
    }
    print(agent, order, result);
}

static void step_epoll_ctl(int agent, int connection) {
    int events = (below(4) ? EPOLLIN : 0) | (below(3) ? 0 : EPOLLOUT) | (below(2) ? EPOLLRDHUP : 0);
    events |= (unsigned[]){0, EPOLLET, EPOLLONESHOT}[below(3)];
    int operation = (int[]){EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_MOD, EPOLL_CTL_DEL}[below(4)];
    struct model *own = &models[agent][connection];
    if (call(agent, (struct order){EPOLL_CTL, connection, operation, events}).value == 0)
        own->events = operation == EPOLL_CTL_DEL ? 0 : events, own->is_edge_due = true;
}

static void step_end(int agent, int connection) {
    struct model *own = &models[agent][connection], *other = &models[!agent][connection];
    int kind = below(5), how = below(3);
    if (!own->is_open) return;
    is_calm[connection] = false;
    if (kind < 2) {
        call(agent, (struct order){SHUTDOWN, connection, 0, how});
        own->has_shut_read |= how != SHUT_WR, own->has_shut_write |= how != SHUT_RD;
        if (how != SHUT_RD) await(!agent, connection, AWAIT_EVENT, POLLRDHUP);
        if (own->has_shut_write && other->has_shut_write) await(agent, connection, AWAIT_EVENT, POLLHUP);
    } else if (kind < 4) {
        bool resets = how == 0 || own->unread > 0;
        call(agent, (struct order){CLOSE, connection, 0, how == 0});
        own->is_open = false, own->events = 0;
        await(!agent, connection, AWAIT_EVENT, resets ? POLLHUP : POLLRDHUP);
    } else if (other->is_open && !own->has_shut_read && !other->has_shut_read &&
               !(own->has_shut_write && other->has_shut_write)) {
        call(agent, (struct order){ESCAPE, connection, how, 0});
        await(agent, connection, AWAIT_BYTES, own->unread);
        await(!agent, connection, AWAIT_BYTES, other->unread);
        if (own->has_shut_write) await(!agent, connection, AWAIT_EVENT, POLLRDHUP);
        if (other->has_shut_write) await(agent, connection, AWAIT_EVENT, POLLRDHUP);
    }
}

static void play(int seed) {
    printf("seed %d\n", seed);
    state = seed * 0x9e3779b97f4a7c15u;
    for (int i = 0; i < CONNECTIONS; i++) {
        /* The others switch in the middle of the sequence. */
        is_calm[i] = below(3);
        for (int agent = 0; agent < 2; agent++) {
            start(agent, (struct order){OPEN, i, 0, is_calm[i]});
            models[agent][i] = (struct model){.is_open = true, .blocks = true};
        }
        collect(0), collect(1);
    }
    for (int step = 0; step < STEPS; step++) {
        int agent = below(2), connection = below(CONNECTIONS), kind = below(100);
        struct order order = {UNREAD + below(DUP - UNREAD + 1), connection, below(6), below(2)};
        if (kind < 25) step_send(agent, connection);
        else if (kind < 50) step_receive(agent, connection);
        else if (kind < 62) step_poll(agent, connection);
        else if (kind < 74) step_epoll_wait(agent);
        else if (kind < 82) step_epoll_ctl(agent, connection);
        else if (kind < 85) call(agent, (struct order){FILL_PIPE, 0, 0, below(2)});
        else if (kind < 100 - 10 * step / STEPS) {
            if (call(agent, order).value == 0 && order.call == BLOCK) models[agent][connection].blocks = order.flags;
        } else step_end(agent, connection);
    }
    for (int agent = 0; agent < 2; agent++) {
        ask(agent, (struct order){.call = FINISH});
        ask(agent, (struct order){.call = FILL_PIPE});
    }
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    setvbuf(stdout, NULL, _IOLBF, 0);
    listener = listen_anywhere();
    pid_t children[2];
    for (side = 0; side < 2; side++) {
        int pair[2];
        CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0);
        if ((children[side] = fork_child()) == 0) close(pair[0]), act(pair[1]);
        close(pair[1]);
        agents[side] = pair[0];
    }
    for (int i = 0; i < atoi(arguments[2]); i++) play(atoi(arguments[1]) + i);
    for (side = 0; side < 2; side++) shutdown(agents[side], SHUT_WR), join(children[side]);
}
