// Completion queues (jfc) and the channels on which a caller sleeps for them (jfce).
#include "objects.h"

#include <poll.h>

struct jfce *urma_create_jfce(struct context *context) {
    if (!context) return refuse(EINVAL);
    CHECK(context, CONTEXT);
    int fd = new_signal_fd();
    if (fd < 0) return NULL;
    struct jfce *jfce = allocate(1, sizeof *jfce);
    *jfce = (struct jfce){.head = {context, fd, 1}, .kind = JFCE};
    LOCK(&context->lock);
    context->children++;
    return jfce;
}

int urma_delete_jfce(struct jfce *jfce) {
    if (!jfce) return EINVAL;
    ENTER(jfce, JFCE);
    if (jfce->users) broken("a jfce was deleted before its jfc");
    close(jfce->head.fd);
    context->children--;
    DISCARD(jfce);
    return 0;
}

struct jfc *urma_create_jfc(struct context *context, struct jfc_cfg *cfg) {
    static _Atomic uint32_t last_id;
    if (!context || !cfg || !cfg->depth || cfg->depth > max_jfc_depth() || cfg->ceq) return refuse(EINVAL);
    CHECK(context, CONTEXT);
    if (cfg->flag >> 2) fail("a jfc's flags %#x are not modelled", cfg->flag);
    LOCK(&context->lock);
    if (cfg->jfce) {
        CHECK(cfg->jfce, JFCE);
        if (cfg->jfce->head.context != context) broken("a jfc was given the jfce of another context");
        cfg->jfce->users++;
    }
    struct jfc *jfc = allocate(1, sizeof *jfc);
    jfc->head = (struct jfc_head){.context = context, .id = id_in(context, ++last_id), .cfg = *cfg};
    jfc->kind = JFC;
    jfc->entries = allocate(cfg->depth, sizeof *jfc->entries);
    jfc->next = context->jfcs;
    context->children++;
    return context->jfcs = jfc;
}

int urma_delete_jfc(struct jfc *jfc) {
    if (!jfc) return EINVAL;
    ENTER(jfc, JFC);
    if (jfc->users) broken("a jfc was deleted before the jetties and jfrs that use it");
    if (jfc->event == TAKEN || jfc->unacknowledged_async)
        broken("deleting a jfc blocks for ever while one of its events is unacknowledged");
    if (jfc->event == FIRED) lower_signal(jfc->head.cfg.jfce->head.fd);
    if (jfc->head.cfg.jfce) jfc->head.cfg.jfce->users--;
    drop_events(context, jfc);
    UNLINK(&context->jfcs, jfc);
    context->children--;
    free(jfc->entries);
    DISCARD(jfc);
    return 0;
}

static struct entry *entry_at(struct jfc *jfc, uint32_t position) {
    return &jfc->entries[(jfc->first + position) % jfc->head.cfg.depth];
}

struct entry junk_entry(uint32_t status, uint32_t jetty) {
    struct entry entry = {0};
    memset(&entry.completion, JUNK, sizeof entry.completion);
    entry.completion.status = status;
    entry.completion.flag = CR_OF_JETTY;
    entry.completion.local_id = jetty;
    return entry;
}

static void tell_senders(struct jfc *jfc, bool armed) {
    for (struct jfr *jfr = jfc->head.context->jfrs; jfr; jfr = jfr->next)
        if (jfr->head.cfg.jfc == jfc) jfr->inbox->armed = armed;
}

static void collect(struct jfc *jfc) {
    for (struct jfr *jfr = jfc->head.context->jfrs; jfr; jfr = jfr->next)
        if (jfr->head.cfg.jfc == jfc) collect_arrivals(jfr);
}

void jfc_add(struct jfc *jfc, const struct entry *entry, bool solicited) {
    if (jfc->failed) return;
    if (jfc->count == jfc->head.cfg.depth) broken("a jfc of depth %u overflowed", jfc->count);
    *entry_at(jfc, jfc->count++) = *entry;
    if (jfc->event != ARMED || (jfc->solicited_only && !solicited && entry->completion.status == CR_SUCCESS)) return;
    jfc->event = FIRED;
    tell_senders(jfc, false);
    raise_signal(jfc->head.cfg.jfce->head.fd);
}

void jfc_purge(struct jfc *jfc, uint32_t jetty) {
    uint32_t kept = 0;
    for (uint32_t position = 0; position < jfc->count; position++) {
        struct entry *entry = entry_at(jfc, position);
        if (entry->completion.local_id != jetty)
            *entry_at(jfc, kept++) = *entry;
        else if (entry->jfr)
            entry->jfr->unpolled--;
    }
    jfc->count = kept;
}

int urma_poll_jfc(struct jfc *jfc, int capacity, struct completion *completions) {
    if (!jfc || !completions || capacity < 0) return -1;
    ENTER(jfc, JFC);
    collect(jfc);
    // A request that is left for a later poll stays in flight while the caller handles these.
    if (!jfc->count) advance(context);
    int count = 0;
    for (; count < batch_limit(context, capacity) && jfc->count; count++) {
        struct entry *entry = entry_at(jfc, 0);
        struct jetty *jetty = entry->completion.jetty;
        completions[count] = entry->completion;
        if (entry->jfr)
            entry->jfr->unpolled--;
        else if (entry->send_count)
            jetty->freed = entry->send_count;
        else
            jetty->may_flush = true;
        jfc->first = (jfc->first + 1) % jfc->head.cfg.depth;
        jfc->count--;
    }
    return count;
}

int urma_rearm_jfc(struct jfc *jfc, bool solicited_only) {
    if (!jfc) return EINVAL;
    ENTER(jfc, JFC);
    if (!jfc->head.cfg.jfce) broken("a jfc without a jfce was armed");
    if (jfc->event == TAKEN) broken("a jfc was armed before its last event was acknowledged");
    // The device ignores a second request with the same sequence number.
    if (jfc->event == FIRED) return 0;
    advance(context);
    if (jfc->event == FIRED) return 0;
    // What is already there raises no event, so the caller must poll again.
    tell_senders(jfc, true);
    collect(jfc);
    if (jfc->event == FIRED) return 0;
    jfc->event = ARMED;
    jfc->solicited_only = solicited_only;
    return 0;
}

static int take_events(struct jfce *jfce, uint32_t capacity, struct jfc **fired) {
    ENTER(jfce, JFCE);
    uint32_t count = 0;
    for (struct jfc *jfc = context->jfcs; jfc && count < capacity; jfc = jfc->next) {
        if (jfc->head.cfg.jfce != jfce || jfc->event != FIRED) continue;
        if (!lower_signal(jfce->head.fd)) broken("a jfce's descriptor was read, and not through urma_wait_jfc");
        jfc->event = TAKEN;
        fired[count++] = jfc;
    }
    return (int)count;
}

int urma_wait_jfc(struct jfce *jfce, uint32_t capacity, int milliseconds, struct jfc **fired) {
    if (!jfce || !capacity || !fired) return -1;
    int count = take_events(jfce, capacity, fired);
    if (count || !milliseconds) return count;
    if (poll(&(struct pollfd){jfce->head.fd, POLLIN, 0}, 1, milliseconds) < 0) return -1;
    return take_events(jfce, capacity, fired);
}

void urma_ack_jfc(struct jfc **jfcs, uint32_t *events, uint32_t count) {
    for (uint32_t i = 0; jfcs && events && i < count; i++) {
        if (!jfcs[i] || !events[i]) continue;
        ENTER(jfcs[i], JFC);
        if (jfcs[i]->event != TAKEN || events[i] != 1) broken("more events were acknowledged than were taken");
        jfcs[i]->event = QUIET;
    }
}
