// Small things that every part needs.
#include "objects.h"

#include <poll.h>
#include <stdarg.h>
#include <sys/eventfd.h>
#include <time.h>

static _Noreturn void die(const char *prefix, const char *format, va_list arguments) {
    char text[400];
    vsnprintf(text, sizeof text, format, arguments);
    fprintf(stderr, "URMA stand-in: %s%s\n", prefix, text);
    abort();
}

void broken(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    die("broken rule: ", format, arguments);
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    die("", format, arguments);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) fail("out of memory");
    return memory;
}

void *refuse(int error) {
    errno = error;
    return NULL;
}

uint64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

uint64_t number_setting(const char *name, uint64_t otherwise) {
    const char *text = getenv(name);
    if (!text || !*text) return otherwise;
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (end == text || end[strspn(end, " \t\r\n")]) fail("%s must be a number, not \"%s\"", name, text);
    return value;
}

bool one_in(struct context *context, unsigned chances) {
    context->random = context->random * 6364136223846793005u + 1442695040888963407u;
    return (context->random >> 33) % chances == 0;
}

int new_signal_fd(void) { return eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE); }

void raise_signal(int fd) {
    if (eventfd_write(fd, 1)) broken("a descriptor that belongs to the library was closed");
}

bool lower_signal(int fd) {
    eventfd_t one;
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 1 && eventfd_read(fd, &one) == 0;
}
