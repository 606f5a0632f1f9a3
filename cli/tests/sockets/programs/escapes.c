/* Descriptors that go where the library cannot follow, with unread bytes in both directions. */
#include "cases.h"

#include <spawn.h>

enum { BACKLOG = 50000, LATER = 300000 };

static void pile_up(struct end *end) { put(end, BACKLOG), meet(); }

void go_on(struct end *end) {
    put(end, LATER), get(end, BACKLOG + LATER);
    CHECK(shutdown(end->fd, SHUT_WR) == 0);
    get_end_of_file(end);
}

void talk(struct end *end) {
    pile_up(end);
    get(end, BACKLOG + LATER), put(end, LATER);
    get_end_of_file(end);
    close(end->fd);
}

/* The arguments with which this program calls `go_on`. */
static char **heir(int fd, struct end *end) {
    static char *words[6] = {NULL, "go-on"};
    words[0] = realpath("/proc/self/exe", NULL);
    CHECK(asprintf(&words[2], "%d", fd) > 0 && asprintf(&words[3], "%lu", end->sent) > 0);
    CHECK(asprintf(&words[4], "%lu", end->received) > 0);
    return words;
}

/* The heir has no library, as a static program would not. */
static char **before_exec(int fd, struct end *end) {
    pile_up(end);
    unsetenv("LD_PRELOAD");
    return heir(fd, end);
}

static void by_exec(struct end *end) {
    char **words = before_exec(end->fd, end);
    execl(words[0], words[0], words[1], words[2], words[3], words[4], NULL);
    CHECK(false);
}

static void by_exec_with_the_library(struct end *end) {
    pile_up(end);
    char **words = heir(end->fd, end);
    CHECK(execv("/", words) < 0);
    execv(words[0], words);
    CHECK(false);
}

static void by_fork_and_exec(struct end *end) {
    char **words = before_exec(end->fd, end);
    pid_t child = fork_child();
    if (child == 0) execv(words[0], words), _exit(1);
    close(end->fd), join(child);
}

static void by_vfork(struct end *end) {
    char **words = before_exec(0, end);
    fcntl(end->fd, F_SETFD, FD_CLOEXEC);
    pid_t child = vfork();
    if (child == 0) dup2(end->fd, 0), closefrom(3), execve(words[0], words, environ), _exit(1);
    join(child);
}

static void by_spawn(struct end *end) {
    char **words = before_exec(40, end);
    posix_spawn_file_actions_t actions;
    pid_t child;
    fcntl(end->fd, F_SETFD, FD_CLOEXEC);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, end->fd, 40);
    CHECK(posix_spawn(&child, words[0], &actions, NULL, words, environ) == 0);
    join(child);
}

static void by_system(struct end *end) {
    char **words = before_exec(end->fd, end), *line;
    CHECK(asprintf(&line, "'%s' go-on %s %s %s", words[0], words[2], words[3], words[4]) > 0);
    CHECK(system(line) == 0);
}

static void by_scm_rights(struct end *end) {
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0);
    struct { struct cmsghdr header; int fd; } control = {{CMSG_LEN(4), SOL_SOCKET, SCM_RIGHTS}, end->fd};
    struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof control};
    pile_up(end);
    CHECK(sendmsg(pair[0], &message, 0) == 0 && close(end->fd) == 0);
    CHECK(recvmsg(pair[1], &message, 0) == 0);
    end->fd = control.fd;
    go_on(end);
}

static void by_splice(struct end *end) {
    int pipes[2];
    uint8_t bytes[100];
    pile_up(end);
    CHECK(pipe(pipes) == 0 && splice(end->fd, NULL, pipes[1], NULL, 100, 0) == 100);
    CHECK(read(pipes[0], bytes, 100) == 100 && matches(bytes, 100, end->received));
    end->received += 100;
    put(end, LATER), get(end, BACKLOG + LATER - 100);
}

static void through_stdio(struct end *end, FILE *in, FILE *out) {
    static uint8_t bytes[BACKLOG + LATER];
    fill(bytes, LATER, end->sent);
    CHECK(fwrite(bytes, LATER, 1, out) == 1 && fflush(out) == 0);
    CHECK(fread(bytes, sizeof bytes, 1, in) == 1 && matches(bytes, sizeof bytes, end->received));
}

static void by_fdopen(struct end *end) {
    pile_up(end);
    FILE *file = fdopen(end->fd, "r+");
    through_stdio(end, file, file);
    CHECK(fclose(file) == 0);
}

static void by_standard_streams(struct end *end) {
    pile_up(end);
    CHECK(dup2(end->fd, 0) == 0 && dup2(end->fd, 1) == 1);
    through_stdio(end, stdin, stdout);
}

static void by_option(struct end *end) {
    pile_up(end);
    CHECK(setsockopt(end->fd, SOL_SOCKET, SO_RCVLOWAT, &(int){2}, sizeof(int)) == 0);
    CHECK(setsockopt(end->fd, SOL_SOCKET, SO_RCVLOWAT, &(int){1}, sizeof(int)) == 0);
    go_on(end);
    CHECK(fast_bytes(end->fd).received < BACKLOG);
}

static void by_syscall(struct end *end) {
    uint8_t byte;
    pile_up(end);
    CHECK(syscall(SYS_read, end->fd, &byte, 1) == 1 && matches(&byte, 1, end->received++));
    put(end, LATER), get(end, BACKLOG + LATER - 1);
}

/* The kernel may refuse the ring. The library cannot know that beforehand. */
static void by_io_uring(struct end *end) {
    pile_up(end);
    syscall(SYS_io_uring_setup, 1, (char[256]){0});
    end->fd = raw_call(SYS_dup, end->fd, 0, 0);
    go_on(end);
}

static void by_nested_epoll(struct end *end) {
    int inner = epoll_create1(0);
    CHECK(epoll_ctl(inner, EPOLL_CTL_ADD, end->fd, &(struct epoll_event){.events = EPOLLIN}) == 0);
    pile_up(end);
    CHECK(poll(&(struct pollfd){inner, POLLIN, 0}, 1, PATIENCE * 1000) == 1);
    go_on(end);
}

static void by_taking_every_descriptor(struct end *end) {
    pile_up(end);
    int last = listener + 20;
    CHECK(dup2(end->fd, last + 1) == last + 1);
    end->fd = last + 1;
    for (int fd = listener; fd <= last; fd++) CHECK(dup2(2, fd) == fd);
    go_on(end);
}

static void on_both_sides_of_a_fork(struct end *end) {
    pile_up(end);
    pid_t child = fork_child();
    if (child == 0) put(end, 1000), get(end, 1000), exit(0);
    join(child);
    end->sent += 1000, end->received += 1000;
    put(end, LATER - 1000), get(end, BACKLOG + LATER - 1000);
}

static void in_a_child_whose_parent_closes(struct end *end) {
    pile_up(end);
    pid_t child = fork_child();
    if (child == 0) usleep(20000), go_on(end), exit(0);
    close(end->fd), join(child);
}

static void in_a_child_whose_parent_exits(struct end *end) {
    pile_up(end);
    pid_t parent = getpid();
    if (fork() > 0) _exit(0);
    EVENTUALLY(getppid() != parent);
    go_on(end);
}

static void in_a_child_by_its_parents_epoll(struct end *end) {
    int set = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, end->fd, &event) == 0);
    pile_up(end);
    pid_t child = fork_child();
    if (child == 0) {
        CHECK(epoll_wait(set, &event, 1, PATIENCE * 1000) == 1);
        go_on(end), exit(0);
    }
    close(end->fd), join(child);
}

static void children_that_leave_it_alone(struct end *end) {
    fcntl(end->fd, F_SETFD, FD_CLOEXEC);
    pid_t child = fork_child();
    if (child == 0) close(end->fd), exit(0);
    join(child);
    if ((child = fork_child()) == 0) execlp("true", "true", NULL), _exit(1);
    join(child);
    CHECK(system("true") == 0);
    check_path(end, true);
}

static void closing_all_else(struct end *end) {
    for (int fd = 3; fd < 1024; fd++)
        if (fd != end->fd) close(fd);
    closefrom(end->fd + 1);
    syscall(SYS_close_range, end->fd + 1, ~0u, 0);
    check_path(end, true);
}

static void a_child_for_the_connection(struct end *end) {
    *end = (struct end){.fd = answer(listener)};
    pid_t child = fork_child();
    if (child == 0) warm_up(end, true), check_path(end, true), exit(0);
    close(end->fd), join(child);
}

static void dial_again(struct end *end) {
    *end = (struct end){.fd = dial(listener)};
    warm_up(end, false), echo(end);
}

/* More than a reader's kernel takes, so the writer has to go on sending after it has closed. */
static void send_megabytes_and_shut_down(struct end *end) {
    put(end, 2 * MIB);
    CHECK(shutdown(end->fd, SHUT_WR) == 0);
    meet(), meet();
}

static void escape_with_megabytes_unread(struct end *end) {
    meet();
    dprintf(end->fd, "%s", "");
    meet();
    get(end, 2 * MIB), get_end_of_file(end);
    CHECK(fast_bytes(end->fd).received < MIB);
}

static void escape_with_megabytes_unsent(struct end *end) {
    put(end, 2 * MIB);
    dprintf(end->fd, "%s", "");
    meet();
    put(end, LATER);
}

static void read_megabytes_late(struct end *end) { meet(), get(end, 2 * MIB + LATER), get_end_of_file(end); }

static void escape_at_once(struct end *end) {
    pile_up(end);
    dprintf(end->fd, "%s", "");
    get(end, BACKLOG), put(end, 1000), get(end, 1000);
}

const struct test_case escapes[] = {
    {"exec", talk, by_exec},
    {"exec_with_the_library", talk, by_exec_with_the_library},
    {"fork_and_exec", talk, by_fork_and_exec},
    {"vfork", talk, by_vfork},
    {"posix_spawn", talk, by_spawn},
    {"system", talk, by_system},
    {"scm_rights", talk, by_scm_rights},
    {"splice", talk, by_splice},
    {"fdopen", talk, by_fdopen},
    {"standard_streams", talk, by_standard_streams},
    {"kernel_only_option", talk, by_option},
    {"syscall", talk, by_syscall},
    {"io_uring", talk, by_io_uring},
    {"nested_epoll", talk, by_nested_epoll},
    {"dup2_onto_every_descriptor", talk, by_taking_every_descriptor},
    {"both_sides_of_a_fork", talk, on_both_sides_of_a_fork},
    {"child_whose_parent_closes", talk, in_a_child_whose_parent_closes},
    {"child_whose_parent_exits", talk, in_a_child_whose_parent_exits},
    {"child_with_its_parents_epoll", talk, in_a_child_by_its_parents_epoll},
    {"children_that_leave_it_alone", echo, children_that_leave_it_alone},
    {"closing_all_else", echo, closing_all_else},
    {"child_for_each_connection", a_child_for_the_connection, dial_again},
    {"megabytes_unread", escape_with_megabytes_unread, send_megabytes_and_shut_down},
    {"megabytes_unsent", read_megabytes_late, escape_with_megabytes_unsent},
    {"both_ends_at_once", escape_at_once, escape_at_once},
    {0},
};
