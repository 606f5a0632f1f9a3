// Making, finding and visiting cards.
#include "objects.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/syscall.h>

#define CARD_NAME "urma-stand-in"

struct mapping {
    struct mapping *next;
    struct card *card;
    unsigned users;
};

struct card *own_card;
static int own_fd;
static struct mapping *mappings;
static pthread_mutex_t mappings_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int32_t cached_thread_id;

static int32_t thread_id(void) {
    if (!cached_thread_id) cached_thread_id = (int32_t)syscall(SYS_gettid);
    return cached_thread_id;
}

static struct card *map(int fd) {
    struct card *card = mmap(NULL, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (card == MAP_FAILED) fail("cannot map a card: %m");
    madvise(card, sizeof *card, MADV_DONTDUMP);
    return card;
}

void card_create(void) {
    own_fd = memfd_create(CARD_NAME, MFD_CLOEXEC);
    if (own_fd < 0 || ftruncate(own_fd, sizeof *own_card)) fail("cannot make a card: %m");
    own_card = map(own_fd);
    own_card->pid = getpid();
    if (getrandom(&own_card->nonce, sizeof own_card->nonce, 0) < 0) fail("getrandom: %m");
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&own_card->alive, &robust);
    // Under Yama only ancestors could copy to this process. Without Yama the call fails, harmlessly.
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

void card_forget_all(void) {
    own_card = NULL;
    mappings = NULL;
    cached_thread_id = 0;
}

struct eid card_eid(unsigned device) {
    return (struct eid){{0xfd, 0x55, 0x42}, (uint8_t)device, own_card->pid, own_fd, own_card->nonce};
}

static struct card *map_peer(const struct eid *eid) {
    char path[64], name[64] = "";
    snprintf(path, sizeof path, "/proc/%d/fd/%d", eid->pid, eid->card_fd);
    // A damaged EID must not open some other file.
    if (readlink(path, name, sizeof name - 1) < 0 || !strstr(name, "/memfd:" CARD_NAME)) return NULL;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return NULL;
    struct card *card = map(fd);
    close(fd);
    if (card->nonce == eid->nonce) return card;
    munmap(card, sizeof *card);
    return NULL;
}

struct card *card_open(const struct eid *eid) {
    struct eid own = card_eid(0);
    if (memcmp(eid->prefix, own.prefix, sizeof own.prefix) || eid->device >= MAX_DEVICES) return NULL;
    if (eid->pid == own.pid && eid->nonce == own.nonce) return own_card;
    LOCK(&mappings_lock);
    for (struct mapping *known = mappings; known; known = known->next) {
        if (known->card->pid != eid->pid || known->card->nonce != eid->nonce) continue;
        known->users++;
        return known->card;
    }
    struct card *card = map_peer(eid);
    if (!card) return NULL;
    struct mapping *added = allocate(1, sizeof *added);
    *added = (struct mapping){mappings, card, 1};
    mappings = added;
    return card;
}

void card_close(struct card *card) {
    if (!card || card == own_card) return;
    LOCK(&mappings_lock);
    struct mapping *known = mappings;
    while (known->card != card) known = known->next;
    if (--known->users) return;
    UNLINK(&mappings, known);
    munmap(card, sizeof *card);
    free(known);
}

bool card_is_alive(struct card *card) {
    if (card->dead) return false;
    int outcome = pthread_mutex_trylock(&card->alive);
    if (outcome == EBUSY) return true;
    card->dead = true;
    if (outcome == EOWNERDEAD) pthread_mutex_consistent(&card->alive);
    pthread_mutex_unlock(&card->alive);
    return false;
}

void card_ring(struct card *card) {
    card->doorbell++;
    syscall(SYS_futex, &card->doorbell, FUTEX_WAKE, 1);
}

void card_await_ring(uint32_t seen, int milliseconds) {
    struct timespec limit = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    syscall(SYS_futex, &own_card->doorbell, FUTEX_WAIT, seen, milliseconds < 0 ? NULL : &limit);
}

int claim_entry(_Atomic uint32_t *first_serial, size_t stride, size_t count, _Atomic uint32_t *cursor) {
    for (size_t tries = 0; tries < count; tries++) {
        uint32_t index = 1 + (*cursor)++ % (count - 1), expected = SERIAL_FREE;
        _Atomic uint32_t *serial = (void *)((char *)first_serial + index * stride);
        if (atomic_compare_exchange_strong(serial, &expected, SERIAL_OUT_OF_SERVICE)) return (int)index;
    }
    return -1;
}

uint32_t new_serial(void) {
    static _Atomic uint32_t last = SERIAL_OUT_OF_SERVICE;
    return ++last;
}

// The state letter of a thread, with 'X' for one that has gone.
static char thread_state(int32_t thread) {
    char path[48], text[128] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", thread);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return errno == ENOENT || errno == ESRCH ? 'X' : 'R';
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    char *name_end = length > 0 ? strrchr(text, ')') : NULL;
    return name_end && name_end[2] != 'Z' ? name_end[2] : 'X';
}

void withdraw(_Atomic uint32_t *serial) {
    uint32_t old = atomic_exchange(serial, SERIAL_OUT_OF_SERVICE);
    if (old <= SERIAL_OUT_OF_SERVICE) return;
    for (struct visit *visit = own_card->visits; visit < own_card->visits + MAX_VISITS; visit++) {
        for (int32_t thread; (thread = visit->thread) && (visit->door_serial == old || visit->grant_serial == old);) {
            __atomic_store_n(&visit->range.iov_len, 0, __ATOMIC_SEQ_CST);
            // A thread stops only between system calls, so no copy of its is under way.
            if (strchr("TtX", thread_state(thread))) break;
            usleep(50);
        }
    }
}

struct visit *visit_begin(struct card *card, struct reference door) {
    for (unsigned tries = 0, at = (unsigned)thread_id(); tries < MAX_VISITS; tries++, at++) {
        struct visit *visit = &card->visits[at % MAX_VISITS];
        int32_t nobody = 0;
        if (!atomic_compare_exchange_strong(&visit->thread, &nobody, thread_id())) continue;
        visit->door_serial = door.serial;
        return visit;
    }
    fail("%d peers were stopped or killed during their requests to one process", MAX_VISITS);
}

bool visit_door_is_open(struct card *card, struct reference door) {
    return !door.serial || card->doors[door.index].serial == door.serial;
}

enum copy_result visit_copy(struct card *card, struct visit *visit, struct reference door, struct reference grant,
                            bool writes, void *local, uint64_t remote, size_t length) {
    visit->grant_serial = grant.serial;
    while (length) {
        visit->range.iov_base = (void *)remote;
        __atomic_store_n(&visit->range.iov_len, length, __ATOMIC_SEQ_CST);
        if (!visit_door_is_open(card, door)) return COPY_NO_ANSWER;
        if (card->grants[grant.index].serial != grant.serial) return COPY_REFUSED;
        struct iovec here = {local, length};
        ssize_t moved = (writes ? process_vm_writev : process_vm_readv)(card->pid, &here, 1, &visit->range, 1, 0);
        if (moved < 0 && errno == ESRCH) return COPY_NO_ANSWER;
        if (moved < 0 && errno == EFAULT) broken("memory was unmapped or protected while it was registered");
        if (moved < 0) fail("cannot copy between this process and %d: %m", card->pid);
        local = (char *)local + moved;
        remote += (size_t)moved;
        length -= (size_t)moved;
    }
    return COPIED;
}

void visit_end(struct visit *visit) {
    atomic_store_explicit(&visit->door_serial, 0, memory_order_release);
    atomic_store_explicit(&visit->grant_serial, 0, memory_order_release);
    atomic_store_explicit(&visit->thread, 0, memory_order_release);
}

bool atomic_unit_take(struct card *card) {
    int32_t holder = 0;
    if (atomic_compare_exchange_strong(&card->atomic_unit, &holder, thread_id())) return true;
    return thread_state(holder) == 'X' && atomic_compare_exchange_strong(&card->atomic_unit, &holder, thread_id());
}
