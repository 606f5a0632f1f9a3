/* cases [NAME]: runs a case, or lists them all. */
#include "cases.h"

int listener;
pid_t second_process;
static int meeting;

void meet(void) {
    CHECK(write(meeting, "", 1) == 1);
    CHECK(read(meeting, &(char){0}, 1) == 1);
}

void check_path(struct end *end, bool is_fast) {
    struct fast_bytes before = fast_bytes(end->fd);
    put(end, 1000), get(end, 1000);
    struct fast_bytes after = fast_bytes(end->fd);
    uint64_t expected = is_fast && expects_fast_path() ? 1000 : 0;
    CHECK(after.sent - before.sent == expected && after.received - before.received == expected);
}

void echo(struct end *end) { get(end, 1000), put(end, 1000); }

long raw_call(long number, long a, long b, long c) {
#ifdef __x86_64__
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
#endif
}

static void run(const struct test_case *test) {
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) == 0);
    listener = listen_anywhere();
    second_process = fork_child();
    bool is_first = second_process != 0;
    meeting = pair[is_first];
    close(pair[!is_first]);
    struct end end = {.fd = is_first ? answer(listener) : dial(listener)};
    warm_up(&end, is_first);
    (is_first ? test->first : test->second)(&end);
    if (is_first && second_process > 0) join(second_process);
    exit(0);
}

int main(int count, char **arguments) {
    if (count == 5) {
        go_on(&(struct end){atoi(arguments[2]), atoll(arguments[3]), atoll(arguments[4])});
        return 0;
    }
    const struct test_case *groups[] = {escapes, waits, faults};
    for (size_t group = 0; group < COUNT(groups); group++)
        for (const struct test_case *test = groups[group]; test->name; test++)
            if (count == 1) puts(test->name);
            else if (strcmp(test->name, arguments[1]) == 0) run(test);
    return count != 1;
}
