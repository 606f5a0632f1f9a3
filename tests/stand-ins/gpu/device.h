/* What both stand-ins share: device memory, pinned memory, and copies that end late. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEVICE_BYTES ((size_t)16 << 30)
#define GRANULE ((size_t)64 << 10)
/* Allocations start this far into their pages, as small ones do in the real runtimes. */
#define SKEW 512

struct allocation {
    struct allocation *next;
    char *address;
    /* Where its bytes really are. No later allocation has the same. */
    char *backing;
    size_t len;
    uint64_t id;
    int device;
    bool is_managed, syncs;
    void (*on_free)(void *, void *);
    void *on_free_data;
};

struct pin {
    struct pin *next;
    char *host;
    /* The address by which copies name it. */
    char *mapped;
    size_t len;
};

struct copy {
    struct copy *next;
    char *target;
    const char *source;
    size_t len;
    /* Its stream or its signal. */
    void *queue;
    uint64_t number;
    int polls_left;
    bool fails;
};

enum { COPIES_UNDER_WAY, BYTES_COPIED, FLUSHES, BYTES_PINNED, THREAD_STATE };

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static char *arena;
/* In the order of their addresses, and of their starts. */
static struct allocation *allocations;
static struct copy *copies;
static struct pin *pins;
static uint64_t counts[THREAD_STATE], last_id, last_copy, failing_copy;
static bool is_held;

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)

static void require(bool holds, const char *rule) {
    if (!holds) {
        fprintf(stderr, "the GPU stand-in: %s\n", rule);
        abort();
    }
}

static bool within(const char *address, size_t len, const char *start, size_t room) {
    size_t offset = (uintptr_t)address - (uintptr_t)start;
    return offset < room && len <= room - offset;
}

static size_t span(size_t len) { return (SKEW + len + GRANULE - 1) / GRANULE * GRANULE; }

static struct allocation *allocation_at(const void *address) {
    struct allocation *found = allocations;
    while (found && !within(address, 1, found->address, found->len)) found = found->next;
    return found;
}

static struct allocation *allocate(int device, size_t len) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (!arena) arena = mmap(NULL, DEVICE_BYTES, PROT_NONE, flags, -1, 0);
    require(arena != MAP_FAILED, "no address space is left");
    if (len > DEVICE_BYTES) return NULL;
    char *start = arena;
    struct allocation **link = &allocations;
    for (; *link && (*link)->address - SKEW < start + span(len); link = &(*link)->next)
        start = (*link)->address - SKEW + span((*link)->len);
    if (!within(start, span(len), arena, DEVICE_BYTES)) return NULL;
    char *backing = mmap(NULL, span(len), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (backing == MAP_FAILED) return NULL;
    struct allocation *made = malloc(sizeof *made);
    *made = (struct allocation){.next = *link, .address = start + SKEW, .backing = backing + SKEW,
                                .len = len, .id = ++last_id, .device = device};
    memset(made->backing, 0xdb, len);
    return *link = made;
}

static void require_no_copy_in(const char *start, size_t len, const char *rule) {
    for (struct copy *copy = copies; copy; copy = copy->next)
        require(!within(copy->source, 1, start, len) && !within(copy->target, 1, start, len), rule);
}

static bool release(void *address) {
    struct allocation **link = &allocations;
    while (*link && (*link)->address != address) link = &(*link)->next;
    struct allocation *freed = *link;
    if (!freed) return false;
    require_no_copy_in(freed->backing, freed->len, "memory was freed during a copy");
    if (freed->on_free) freed->on_free(address, freed->on_free_data);
    /* It stays mapped, so a stale registration goes on working on the wrong memory. */
    madvise(freed->backing - SKEW, span(freed->len), MADV_DONTNEED);
    *link = freed->next;
    free(freed);
    return true;
}

static struct pin *pin_at(const void *mapped, size_t len) {
    struct pin *found = pins;
    while (found && !within(mapped, len, found->mapped, found->len)) found = found->next;
    return found;
}

static void pin(char *host, char *mapped, size_t len) {
    struct pin *made = malloc(sizeof *made);
    *made = (struct pin){pins, host, mapped, len};
    pins = made;
    counts[BYTES_PINNED] += len;
}

static bool unpin(void *host) {
    struct pin **link = &pins;
    while (*link && (*link)->host != host) link = &(*link)->next;
    struct pin *freed = *link;
    if (!freed) return false;
    require_no_copy_in(host, freed->len, "memory was unpinned during a copy");
    counts[BYTES_PINNED] -= freed->len;
    *link = freed->next;
    free(freed);
    return true;
}

/* Where the CPU finds one side of a copy. */
static char *resolve(const void *address, size_t len) {
    const char *start = address;
    struct pin *pinned = pin_at(start, len);
    if (pinned) return pinned->host + (start - pinned->mapped);
    if (!arena || !within(start, 1, arena, DEVICE_BYTES)) return (char *)start;
    struct allocation *found = allocation_at(start);
    require(found && within(start, len, found->address, found->len), "a copy overran its memory");
    return found->backing + (start - found->address);
}

static void copy_now(void *target, const void *source, size_t len) {
    memcpy(resolve(target, len), resolve(source, len), len);
}

static void start_copy(void *target, const void *source, size_t len, void *queue) {
    struct copy **link = &copies;
    while (*link) link = &(*link)->next;
    uint64_t number = ++last_copy;
    *link = malloc(sizeof **link);
    **link = (struct copy){NULL, resolve(target, len), resolve(source, len), len, queue, number,
                           1 + (int)(number * 7 % 5), number == failing_copy};
    counts[COPIES_UNDER_WAY]++;
    counts[BYTES_COPIED] += len;
    counts[FLUSHES] += len == 1 && allocation_at(source);
}

/* Polls or waits for a queue's copies up to a number, in order, and tells `ended` of each that
 * ends. Returns whether none is left. */
static bool advance(void *queue, uint64_t last, bool waits, void (*ended)(const struct copy *)) {
    for (struct copy **link = &copies; *link && (*link)->number <= last;) {
        struct copy *copy = *link;
        if (copy->queue != queue) {
            link = &copy->next;
            continue;
        }
        if (!waits && (is_held || copy->polls_left-- > 0)) return false;
        if (!copy->fails) memcpy(copy->target, copy->source, copy->len);
        ended(copy);
        counts[COPIES_UNDER_WAY]--;
        *link = copy->next;
        free(copy);
    }
    return true;
}

static int make_dma_buf(char *backing, size_t len) {
    uintptr_t words[2] = {(uintptr_t)backing, len};
    int file = memfd_create("stand-in-dma-buf", 0);
    require(file >= 0 && write(file, words, sizeof words) == sizeof words, "no descriptor is left");
    return file;
}

static uint64_t thread_state(void);

void *weftlink_stand_in_peer_memory(void *address, size_t len) {
    LOCKED;
    struct allocation *found = allocation_at(address);
    bool is_fit = found && !found->is_managed && within(address, len, found->address, found->len);
    return is_fit ? resolve(address, len) : NULL;
}

void weftlink_stand_in_hold(int holds) {
    LOCKED;
    is_held = holds;
}

void weftlink_stand_in_fail(int nth) {
    LOCKED;
    failing_copy = last_copy + (uint64_t)nth;
}

uint64_t weftlink_stand_in_count(int what) {
    LOCKED;
    return what == THREAD_STATE ? thread_state() : counts[what];
}
