/* many idle|short COUNT: makes that many connections, and prints what each end then holds.
 *
 * Idle ones have carried 64 KiB each way, and stay open. Short ones are closed one by one, and the
 * figures are the growth after the first tenth.
 */
#include "common.h"

#include <dirent.h>

struct holdings {
    long resident_kib, heap_kib, descriptors, mappings;
};

static struct holdings holdings(void) {
    struct holdings held = {0};
    char line[512];
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file)) {
        sscanf(line, "VmRSS: %ld", &held.resident_kib);
        sscanf(line, "RssAnon: %ld", &held.heap_kib);
    }
    fclose(file);
    for (file = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, file);) held.mappings++;
    fclose(file);
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) held.descriptors++;
    closedir(folder);
    return held;
}

int main(int argument_count, char **arguments) {
    CHECK(argument_count == 3);
    bool stay_open = strcmp(arguments[1], "idle") == 0;
    int count = atoi(arguments[2]), listener = listen_anywhere(), set;
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit), limit.rlim_cur = limit.rlim_max, setrlimit(RLIMIT_NOFILE, &limit);
    pid_t child = fork_child();
    struct holdings before = {0};
    struct end last = {.fd = child ? answer(listener) : dial(listener)};
    set = epoll_create1(0);
    for (int i = 0; i < count; i++) {
        if (!stay_open && i == count / 10) before = holdings();
        struct end end = {.fd = child ? answer(listener) : dial(listener)};
        CHECK(epoll_ctl(set, EPOLL_CTL_ADD, end.fd, &(struct epoll_event){.events = EPOLLIN}) == 0);
        warm_up(&end, child);
        size_t len = stay_open ? 64 * KIB : 100;
        if (child) put(&end, len), get(&end, len);
        else get(&end, len), put(&end, len);
        if (stay_open) continue;
        if ((child == 0) == i % 2) get_end_of_file(&end);
        close(end.fd);
    }
    struct holdings after = holdings();
    printf("resident_kib=%ld heap_kib=%ld descriptors=%ld mappings=%ld\n",
           after.resident_kib - before.resident_kib, after.heap_kib - before.heap_kib,
           after.descriptors - before.descriptors, after.mappings - before.mappings);
    put(&last, 1), get(&last, 1);
    if (child) join(child);
}
