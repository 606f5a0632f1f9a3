// A card is the part of a process's devices that its peers can see: an anonymous file, which they
// map. The initiator of a request does all the work, by checking the target's card and copying to
// or from its memory. A process may be stopped or killed anywhere, so a card has no locks.
#pragma once

#include <stdatomic.h>
#include <sys/uio.h>

#include "abi.h"

#pragma GCC visibility push(hidden)

enum {
    PAGE = 4096,
    MAX_DEVICES = 8,
    MAX_JETTIES = 16384,
    MAX_JFRS = 512,
    MAX_SEGMENTS = 65536,
    MAX_JFR_DEPTH = 4096,
    MAX_JFR_SGE = 4,
    MAX_VISITS = 256,
};

// An entry of a table is in service while its serial is above this. No serial is used twice.
enum { SERIAL_FREE, SERIAL_OUT_OF_SERVICE };

// Names an entry as it was at one time. Serial 0 names nothing.
struct reference {
    uint32_t index, serial;
};

struct grant {
    _Atomic uint32_t serial;
    uint32_t device, access, token;
    bool has_token;
    uint64_t address, length;
};

struct door {
    _Atomic uint32_t serial;
    uint32_t device, mode, inbox;
    bool multi_path;
    _Atomic uint64_t bound_to;
};

struct span {
    uint64_t address;
    uint32_t length;
    struct reference grant;
};

// A posted receive, and then what arrived in it.
struct receive {
    struct span spans[MAX_JFR_SGE];
    uint32_t span_count;
    uint32_t status, opcode, length, jetty;
    bool solicited;
    uint64_t immediate;
    struct object_id sender;
};

struct inbox {
    _Atomic uint32_t serial;
    uint32_t token;
    bool has_token;
    _Atomic bool armed;
    _Atomic uint64_t posted, taken, arrived;
    _Alignas(PAGE) _Atomic uint32_t waiting[MAX_JFR_DEPTH];
    // Each is a position in the stream of arrivals, counted from 1, above a 16-bit index.
    _Atomic uint64_t arrivals[MAX_JFR_DEPTH];
    struct receive receives[MAX_JFR_DEPTH];
};

// A peer's thread at work in the owner's memory. The kernel reads `range` from here, so the owner
// can cancel the copy of a visitor that was stopped just before its system call.
struct visit {
    _Alignas(64) _Atomic int32_t thread;
    _Atomic uint32_t door_serial, grant_serial;
    struct iovec range;
};

struct card {
    int32_t pid;
    uint32_t nonce;
    pthread_mutex_t alive; // Held by the owner's worker, and released by the kernel.
    _Atomic bool dead;
    _Atomic uint32_t doorbell;
    _Atomic int32_t atomic_unit;
    _Atomic bool port_down[MAX_DEVICES];
    struct visit visits[MAX_VISITS];
    struct door doors[MAX_JETTIES];
    struct grant grants[MAX_SEGMENTS];
    struct inbox inboxes[MAX_JFRS];
};

extern struct card *own_card;

void card_create(void);
void card_forget_all(void);
struct eid card_eid(unsigned device);
// Maps the card of `eid`, or gives null if there is none.
struct card *card_open(const struct eid *eid);
void card_close(struct card *card);
bool card_is_alive(struct card *card);
void card_ring(struct card *card);
void card_await_ring(uint32_t seen, int milliseconds);

// Takes a free entry of a table, out of service. Gives -1 if the table is full.
#define CLAIM(table, cursor) claim_entry(&(table)[0].serial, sizeof(table)[0], sizeof(table) / sizeof(table)[0], cursor)
int claim_entry(_Atomic uint32_t *first_serial, size_t stride, size_t count, _Atomic uint32_t *cursor);
uint32_t new_serial(void);

// Takes an entry of our own out of service, and returns when no visitor can act on it any more.
void withdraw(_Atomic uint32_t *serial);

enum copy_result { COPIED, COPY_NO_ANSWER, COPY_REFUSED };

struct visit *visit_begin(struct card *card, struct reference door);
bool visit_door_is_open(struct card *card, struct reference door);
enum copy_result visit_copy(struct card *card, struct visit *visit, struct reference door, struct reference grant,
                            bool writes, void *local, uint64_t remote, size_t length);
void visit_end(struct visit *visit);
bool atomic_unit_take(struct card *card);

#pragma GCC visibility pop
