// Shared receive queues (jfr): the owner's side, and the sender's.
#include "objects.h"

#include <sys/mman.h>

enum { INDEX_BITS = 16 };

static uint32_t power_of_two_above(uint32_t value) {
    uint32_t power = 1;
    while (power < value) power *= 2;
    return power;
}

struct jfr *urma_create_jfr(struct context *context, struct jfr_cfg *cfg) {
    static _Atomic uint32_t cursor;
    if (!context || !cfg || !cfg->jfc || (cfg->mode != MODE_RM && cfg->mode != MODE_RC)) return refuse(EINVAL);
    CHECK(context, CONTEXT);
    CHECK(cfg->jfc, JFC);
    cfg->order = settled_order(cfg->mode, cfg->order);
    if (!cfg->depth || cfg->depth > max_queue_depth() || power_of_two_above(cfg->depth) > max_queue_depth() ||
        !cfg->max_sge || cfg->max_sge > MAX_JFR_SGE || cfg->token_policy > TOKEN_PLAIN || cfg->min_rnr_timer > 31)
        return refuse(EINVAL);
    if (cfg->jfc->head.context != context) broken("a jfr was given the jfc of another context");
    if (cfg->id || cfg->tag_matching || cfg->other_flags) fail("a jfr's own id and extra flags are not modelled");
    int index = CLAIM(own_card->inboxes, &cursor);
    if (index < 0) return refuse(ENOMEM);

    struct jfr *jfr = allocate(1, sizeof *jfr);
    jfr->head = (struct jfr_head){.context = context, .id = id_in(context, (uint32_t)index), .cfg = *cfg};
    jfr->kind = JFR;
    while (jfr->spare_count < cfg->depth) jfr->spare[jfr->spare_count] = jfr->spare_count, jfr->spare_count++;
    LOCK(&context->lock);
    struct inbox *inbox = jfr->inbox = &own_card->inboxes[index];
    inbox->posted = inbox->taken = inbox->arrived = 0;
    inbox->token = cfg->token;
    inbox->has_token = cfg->token_policy != TOKEN_NONE;
    inbox->armed = cfg->jfc->event == ARMED;
    inbox->serial = new_serial();
    cfg->jfc->users++;
    context->children++;
    jfr->next = context->jfrs;
    return context->jfrs = jfr;
}

int urma_modify_jfr(struct jfr *jfr, struct queue_attr *attributes) {
    if (!jfr || !attributes || !attributes->mask) return EINVAL;
    ENTER(jfr, JFR);
    if (attributes->mask != MODIFY_STATE || attributes->state != JFR_ERROR) fail("a jfr can only be put in error");
    jfr->inbox->serial = SERIAL_OUT_OF_SERVICE;
    return 0;
}

int urma_delete_jfr(struct jfr *jfr) {
    if (!jfr) return EINVAL;
    ENTER(jfr, JFR);
    if (jfr->users) broken("a jfr was deleted before the jetties that share it");
    if (jfr->unacknowledged_async) broken("deleting a jfr blocks for ever while one of its events is unacknowledged");
    struct inbox *inbox = jfr->inbox;
    size_t rings = offsetof(struct inbox, waiting);
    if (madvise((char *)inbox + rings, sizeof *inbox - rings, MADV_REMOVE))
        memset((void *)inbox->arrivals, 0, sizeof inbox->arrivals);
    inbox->serial = SERIAL_FREE;
    drop_events(context, jfr);
    jfr->head.cfg.jfc->users--;
    UNLINK(&context->jfrs, jfr);
    context->children--;
    DISCARD(jfr);
    return 0;
}

static int post_one(struct jfr *jfr, const struct receive_wr *wr) {
    struct context *context = jfr->head.context;
    if (wr->buffers.count > jfr->head.cfg.max_sge) return EINVAL;
    if (jfr->unpolled == jfr->head.cfg.depth)
        return context->head.device->bonding && one_in(context, 2) ? EAGAIN : ENOMEM;
    uint32_t index = jfr->spare[--jfr->spare_count];
    struct inbox *inbox = jfr->inbox;
    struct receive *receive = &inbox->receives[index];
    receive->span_count = 0;
    for (uint32_t i = 0; i < wr->buffers.count; i++)
        if (wr->buffers.sges[i].length)
            receive->spans[receive->span_count++] = local_span(context, &wr->buffers.sges[i]);
    jfr->user[index] = wr->user;
    jfr->unpolled++;
    inbox->waiting[inbox->posted % MAX_JFR_DEPTH] = index;
    inbox->posted++;
    return 0;
}

static int post(struct jfr *jfr, struct receive_wr *wr, struct receive_wr **refused) {
    if (!jfr || !wr || !refused) return EINVAL;
    ENTER(jfr, JFR);
    for (; wr; wr = wr->next) {
        int status = post_one(jfr, wr);
        if (status) return *refused = wr, status;
    }
    return 0;
}

int urma_post_jfr_wr(struct jfr *jfr, struct receive_wr *wr, struct receive_wr **refused) {
    int status = post(jfr, wr, refused);
    if (!status) jfr->posted_to_directly = true;
    return status;
}

int urma_post_jetty_recv_wr(struct jetty *jetty, struct receive_wr *wr, struct receive_wr **refused) {
    if (!jetty) return EINVAL;
    CHECK(jetty, JETTY);
    return post(jetty->head.cfg.jfr, wr, refused);
}

void collect_arrivals(struct jfr *jfr) {
    for (;; jfr->collected++) {
        uint64_t arrival = jfr->inbox->arrivals[jfr->collected % MAX_JFR_DEPTH];
        if (arrival >> INDEX_BITS != jfr->collected + 1) return;
        uint32_t index = (uint16_t)arrival;
        const struct receive *receive = &jfr->inbox->receives[index];
        jfr->spare[jfr->spare_count++] = index;
        struct jetty *jetty = jfr->head.context->jetties;
        while (jetty && jetty->head.id.id != receive->jetty) jetty = jetty->next;
        if (!jetty) { // Its sender was stopped while the jetty was deleted.
            jfr->unpolled--;
            continue;
        }
        struct entry entry = junk_entry(receive->status, receive->jetty);
        struct completion *completion = &entry.completion;
        entry.jfr = jfr;
        completion->flag |= CR_IS_RECEIVE;
        completion->user = jfr->user[index];
        completion->opcode = receive->opcode;
        completion->length = receive->length;
        completion->remote_id.eid = receive->sender.eid;
        completion->remote_id.id = receive->sender.id;
        completion->jetty = jetty;
        if (receive->opcode != GOT_SEND) completion->immediate = receive->immediate;
        jfc_add(jfr->head.cfg.jfc, &entry, receive->solicited);
    }
}

struct receive *inbox_take(struct inbox *inbox) {
    for (uint64_t taken = inbox->taken; taken < inbox->posted;) {
        uint32_t index = inbox->waiting[taken % MAX_JFR_DEPTH];
        if (atomic_compare_exchange_weak(&inbox->taken, &taken, taken + 1)) return &inbox->receives[index];
    }
    return NULL;
}

// One exchange both takes a place and fills it, so a sender that stops here holds up no other.
void inbox_deliver(struct card *card, struct inbox *inbox, struct receive *receive) {
    for (bool placed = false; !placed;) {
        uint64_t position = inbox->arrived;
        _Atomic uint64_t *cell = &inbox->arrivals[position % MAX_JFR_DEPTH];
        uint64_t old = *cell, new = (position + 1) << INDEX_BITS | (uint64_t)(receive - inbox->receives);
        placed = old >> INDEX_BITS <= position && atomic_compare_exchange_strong(cell, &old, new);
        atomic_compare_exchange_strong(&inbox->arrived, &position, position + 1);
    }
    if (inbox->armed) card_ring(card);
}
