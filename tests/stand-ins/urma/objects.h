// The library's own side of each object. One lock in a context guards all that belongs to it.
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "card.h"

#pragma GCC visibility push(hidden)

enum {
    MAX_SEND_SGE = 13,
    MAX_INLINE = 208,
    MAX_SEND = 65536,
    MAX_CTP_SEND = 4096,
    MAX_TRANSFER = 256 << 20,
    TOKEN_ID_SHIFT = 8,
    // Fills what the real provider leaves unwritten.
    JUNK = 0xa5,
};

enum kind { CONTEXT = 0x57a2d100, JFCE, JFC, JFR, JETTY, TARGET, REGISTERED, IMPORTED };

struct device {
    struct device_head head;
    unsigned index;
    bool bonding;
    _Atomic bool dead, replugged, refuses_to_unregister;
    _Atomic uint32_t next_status; // An injected error, for the next request.
    _Atomic uint64_t requests;
};

struct context {
    struct context_head head;
    enum kind kind;
    struct context *next;
    pthread_mutex_t lock;
    unsigned children, unfinished;
    uint64_t random;
    struct jfc *jfcs;
    struct jfr *jfrs;
    struct jetty *jetties;
    struct queued_event *events;
};

struct jfce {
    struct jfce_head head;
    enum kind kind;
    unsigned users;
};

struct entry {
    struct completion completion;
    struct jfr *jfr;     // Of a receive.
    uint64_t send_count; // Of a send: polling it frees the send queue up to here.
};

struct jfc {
    struct jfc_head head;
    enum kind kind;
    struct jfc *next;
    unsigned users, unacknowledged_async;
    bool solicited_only, failed;
    enum { QUIET, ARMED, FIRED, TAKEN } event;
    uint32_t first, count;
    struct entry *entries;
};

struct jfr {
    struct jfr_head head;
    enum kind kind;
    struct jfr *next;
    unsigned users, unacknowledged_async;
    struct inbox *inbox;
    bool posted_to_directly;
    uint64_t collected;
    uint32_t unpolled, spare_count;
    uint32_t spare[MAX_JFR_DEPTH];
    uint64_t user[MAX_JFR_DEPTH];
};

struct target {
    struct target_head head;
    enum kind kind;
    struct card *card;
    uint32_t token;
    bool bound;
    unsigned unfinished;
    // What earlier requests, met in the current sweep of a send queue, have yet to finish.
    uint64_t sweep;
    bool behind_ordered, behind_read;
};

struct segment {
    struct segment_head head;
    enum kind kind;
    struct reference grant;
    uint32_t token;
};

struct request {
    uint32_t opcode, status, length, moved;
    struct send_flag flag;
    bool finished, has_token;
    struct target *target;
    uint64_t user, immediate, operand, swap, remote_address;
    uint32_t token_id, token;
    uint64_t deadline; // In microseconds. Set by the first attempt that gets nowhere.
    bool deadline_is_rnr;
    uint64_t first_block; // Counted over all the jetty's requests.
    uint32_t span_count;
    struct span spans[MAX_SEND_SGE];
    uint8_t inline_bytes[MAX_INLINE];
};

struct jetty {
    struct jetty_head head;
    enum kind kind;
    struct jetty *next;
    unsigned unacknowledged_async;
    uint32_t state;
    bool may_flush;
    // While it is stopping: when that is reported, and how many requests complete first.
    uint64_t stops_at, fetched;
    struct door *door;
    // Counts of requests: freed <= reported <= posted.
    uint64_t freed, reported, posted;
    uint64_t blocks_posted;
    struct request *requests;
};

// support.c

// Ends the process, because the caller broke a rule that the real library would not report.
_Noreturn void broken(const char *format, ...) __attribute__((format(printf, 1, 2)));
// Ends the process, because the stand-in cannot go on.
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocate(size_t count, size_t size);
void *refuse(int error);
uint64_t microseconds(void);
uint64_t number_setting(const char *name, uint64_t otherwise);
bool one_in(struct context *context, unsigned chances);
int new_signal_fd(void);
void raise_signal(int fd);
bool lower_signal(int fd);

static inline void unlock_at_exit(pthread_mutex_t **lock) { pthread_mutex_unlock(*lock); }
#define LOCK_NAMED(name, lock) \
    pthread_mutex_t *PASTE(held_, name) __attribute__((cleanup(unlock_at_exit))) = (lock); \
    pthread_mutex_lock(PASTE(held_, name))
// Holds the lock until the end of the block.
#define LOCK(lock) LOCK_NAMED(__LINE__, lock)

extern bool inherited;
#define CHECK(object, expected) \
    do { \
        if (inherited) broken("%s: the process forked with live resources", __func__); \
        if ((object)->kind != (expected)) broken("%s: %s is not a live " #expected, __func__, #object); \
    } while (0)
// Checks the object, names its context `context`, and locks that until the end of the block.
#define ENTER(object, expected) \
    CHECK(object, expected); \
    struct context *context = (object)->head.context; \
    LOCK(&context->lock)
#define DISCARD(object) (*(volatile enum kind *)&(object)->kind = 0, free(object))
#define UNLINK(list, item) \
    do { \
        __typeof__(list) link = (list); \
        while (*link != (item)) link = &(*link)->next; \
        *link = (item)->next; \
    } while (0)

// device.c
extern struct device devices[MAX_DEVICES];
extern unsigned device_count;
extern struct context *contexts;
extern pthread_mutex_t contexts_lock; // Taken before a context's lock.
uint32_t max_queue_depth(void);
uint32_t max_jfc_depth(void);
// How many completions one call gives, of those that were asked for.
int batch_limit(const struct context *context, int capacity);
bool priority_suits(unsigned priority, unsigned tp_type);
struct object_id id_in(struct context *context, uint32_t id);

// completions.c
struct entry junk_entry(uint32_t status, uint32_t jetty);
void jfc_add(struct jfc *jfc, const struct entry *entry, bool solicited);
void jfc_purge(struct jfc *jfc, uint32_t jetty);

// receives.c
void collect_arrivals(struct jfr *jfr);
struct receive *inbox_take(struct inbox *inbox);
void inbox_deliver(struct card *card, struct inbox *inbox, struct receive *receive);

// jetty.c
uint32_t settled_order(uint32_t mode, uint32_t order);
uint64_t jetty_key(const struct object_id *id);
bool uses_ctp(const struct jetty *jetty, const struct target *target);
void jetty_stop(struct jetty *jetty, uint32_t state);
void jetty_report_stop(struct jetty *jetty);

// segments.c
struct span local_span(struct context *context, const struct sge *sge);

// send_queue.c
struct request *request_at(struct jetty *jetty, uint64_t count);
void finish(struct jetty *jetty, struct request *request, uint32_t status);
void report_next(struct jetty *jetty);
// Gives each request its turn, and says whether any got further.
bool advance(struct context *context);

// execute.c
enum { UNFINISHED = -1 };
// Tries a request once, and gives its status or UNFINISHED.
int execute(struct jetty *jetty, struct request *request);

// events.c
void queue_event(struct context *context, uint32_t type, void *element);
void drop_events(struct context *context, void *element);

// faults.c
void faults_start(void);
void faults_count(struct device *device);
// Applies those that are due, and gives the milliseconds until the next look, or -1.
int faults_apply(void);

// worker.c
void worker_start(void);
void worker_needed(void);

#pragma GCC visibility pop
