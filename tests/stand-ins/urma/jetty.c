// Jetties, their states, and importing and binding those of peers.
#include "objects.h"

static bool order_is_legal(uint32_t mode, uint32_t order) {
    if (mode == MODE_RM) return order == ORDER_DEFAULT || order == ORDER_INITIATOR;
    return mode == MODE_RC && order <= ORDER_NONE && order != ORDER_INITIATOR;
}

// The newest release writes its default back into the caller's structure.
uint32_t settled_order(uint32_t mode, uint32_t order) {
    if (RELEASE < RELEASE_00cc16f1 || order != ORDER_DEFAULT) return order;
    return mode == MODE_RM ? ORDER_INITIATOR : ORDER_LOWER_LAYER;
}

uint64_t jetty_key(const struct object_id *id) { return (uint64_t)id->eid.nonce << 32 | id->id; }

// On a bonding device the jetty's own flag chooses CTP, and in v25.12.0 nothing else does.
bool uses_ctp(const struct jetty *jetty, const struct target *target) {
    bool asked = target->head.tp_type == TP_CTP;
    if (!jetty->head.context->head.device->bonding) return asked;
    return jetty->head.cfg.send.multi_path || (RELEASE >= RELEASE_b081 && asked);
}

static bool cfg_is_legal(struct context *context, struct jetty_cfg *cfg) {
    struct jfs_cfg *send = &cfg->send;
    if (!send->jfc || !cfg->share_jfr || !cfg->jfr || !order_is_legal(send->mode, send->order)) return false;
    CHECK(send->jfc, JFC);
    CHECK(cfg->jfr, JFR);
    send->order = settled_order(send->mode, send->order);
    if (send->mode != cfg->jfr->head.cfg.mode || send->order != cfg->jfr->head.cfg.order) return false;
    if (RELEASE == RELEASE_v25_12_0 && context->head.device->bonding && send->mode == MODE_RM && !send->multi_path)
        return false;
    return send->depth && send->depth <= max_queue_depth() && send->max_inline <= MAX_INLINE &&
           send->max_sge <= MAX_SEND_SGE && send->max_rsge <= 1 && send->priority < 16 && send->rnr_retry <= 7 &&
           send->err_timeout <= 31 && !send->unordered_completions;
}

struct jetty *urma_create_jetty(struct context *context, struct jetty_cfg *cfg) {
    static _Atomic uint32_t cursor;
    if (!context || !cfg) return refuse(EINVAL);
    CHECK(context, CONTEXT);
    if (!cfg_is_legal(context, cfg)) return refuse(EINVAL);
    struct jfr *jfr = cfg->jfr;
    if (cfg->send.jfc->head.context != context || jfr->head.context != context)
        broken("a jetty was given a queue of another context");
    if (cfg->receive_jfc && cfg->receive_jfc != jfr->head.cfg.jfc)
        broken("udma completes receives in the jfr's own jfc, and not in the one that the jetty names");
    if (cfg->id || cfg->group || cfg->other_flags || cfg->send.other_flags)
        fail("a jetty's own id, groups and extra flags are not modelled");
    if (context->head.device->dead) return refuse(EIO);
    int index = CLAIM(own_card->doors, &cursor);
    if (index < 0) return refuse(ENOMEM);

    struct jetty *jetty = allocate(1, sizeof *jetty);
    jetty->head = (struct jetty_head){.context = context, .id = id_in(context, (uint32_t)index), .cfg = *cfg};
    jetty->head.cfg.receive_jfc = jfr->head.cfg.jfc;
    jetty->kind = JETTY;
    jetty->state = JETTY_READY;
    jetty->requests = allocate(cfg->send.depth, sizeof *jetty->requests);
    LOCK(&context->lock);
    struct door *door = jetty->door = &own_card->doors[index];
    door->device = context->head.device->index;
    door->mode = cfg->send.mode;
    door->inbox = jfr->head.id.id;
    door->multi_path = cfg->send.multi_path;
    door->bound_to = 0;
    door->serial = new_serial();
    cfg->send.jfc->users++;
    jfr->users++;
    context->children++;
    jetty->next = context->jetties;
    return context->jetties = jetty;
}

// The device had fetched half of what was left, and flushes that. The rest is for urma_flush_jetty.
void jetty_stop(struct jetty *jetty, uint32_t state) {
    enum { STOPPING_US = 100 };
    if (jetty->state == state || jetty->state == JETTY_ERROR) return;
    if (jetty->stops_at) jetty_report_stop(jetty);
    jetty->fetched = jetty->state == JETTY_READY ? (jetty->posted - jetty->reported) / 2 : 0;
    jetty->state = state;
    jetty->may_flush = false;
    if (state == JETTY_ERROR) withdraw(&jetty->door->serial);
    for (uint64_t count = jetty->reported; count < jetty->posted; count++)
        if (!request_at(jetty, count)->finished) finish(jetty, request_at(jetty, count), CR_FLUSHED);
    jetty->stops_at = microseconds() + STOPPING_US;
    jetty->head.context->unfinished++;
    worker_needed();
}

void jetty_report_stop(struct jetty *jetty) {
    jetty->stops_at = 0;
    jetty->head.context->unfinished--;
    collect_arrivals(jetty->head.cfg.jfr);
    for (; jetty->fetched; jetty->fetched--) report_next(jetty);
    struct entry done = junk_entry(jetty->state == JETTY_ERROR ? CR_FLUSH_DONE : CR_SUSPEND_DONE, jetty->head.id.id);
    done.completion.jetty = jetty;
    jfc_add(jetty->head.cfg.send.jfc, &done, true);
}

int urma_modify_jetty(struct jetty *jetty, struct queue_attr *attributes) {
    if (!jetty || !attributes || !(attributes->mask & MODIFY_STATE)) return EINVAL;
    ENTER(jetty, JETTY);
    uint32_t state = attributes->state;
    if (state == jetty->state) return 0;
    if (state == JETTY_RESET) fail("resetting a jetty is not modelled");
    if (state != JETTY_ERROR && (state != JETTY_SUSPENDED || jetty->state != JETTY_READY)) return FAIL;
    jetty_stop(jetty, state);
    return 0;
}

int urma_query_jetty(struct jetty *jetty, struct jetty_cfg *cfg, struct queue_attr *attributes) {
    if (!jetty || !cfg || !attributes) return EINVAL;
    ENTER(jetty, JETTY);
    if (context->head.device->bonding) return EINVAL;
    *cfg = jetty->head.cfg;
    *attributes = (struct queue_attr){.state = jetty->state};
    return 0;
}

// Gives all that no polled completion has freed, even unsignalled requests that succeeded.
int urma_flush_jetty(struct jetty *jetty, int capacity, struct completion *completions) {
    if (!jetty || !completions || capacity <= 0) return -EINVAL;
    ENTER(jetty, JETTY);
    if ((uint32_t)capacity > jetty->head.cfg.send.depth) return -EINVAL;
    int count = 0;
    for (; jetty->may_flush && count < batch_limit(context, capacity) && jetty->freed < jetty->posted; count++) {
        const struct request *request = request_at(jetty, jetty->freed++);
        completions[count] = (struct completion){.status = CR_UNHANDLED,
                                                 .user = request->user,
                                                 .opcode = UINT8_MAX,
                                                 .flag = CR_OF_JETTY,
                                                 .length = request->length,
                                                 .local_id = jetty->head.id.id};
    }
    return count;
}

int urma_delete_jetty(struct jetty *jetty) {
    if (!jetty) return EINVAL;
    ENTER(jetty, JETTY);
    struct jfc *jfc = jetty->head.cfg.send.jfc;
    struct jfr *jfr = jetty->head.cfg.jfr;
    if (jetty->head.bound) broken("a jetty was deleted while it was bound");
    if (jetty->unacknowledged_async)
        broken("deleting a jetty blocks for ever while one of its events is unacknowledged");
    if (jetty->posted && (jetty->state != JETTY_ERROR || !(jetty->may_flush || jfc->failed)))
        broken("a used jetty must be put in error, and polled until FLUSH_ERR_DONE, before it is deleted");
    if (jetty->stops_at) jetty_report_stop(jetty);
    withdraw(&jetty->door->serial);
    collect_arrivals(jfr);
    // As on udma, unpolled receives go too, and their buffers never come back to the caller.
    jfc_purge(jfc, jetty->head.id.id);
    jfc_purge(jfr->head.cfg.jfc, jetty->head.id.id);
    drop_events(context, jetty);
    jetty->door->serial = SERIAL_FREE;
    jfc->users--;
    jfr->users--;
    UNLINK(&context->jetties, jetty);
    context->children--;
    free(jetty->requests);
    DISCARD(jetty);
    return 0;
}

// RTP is set up by an exchange with the peer's host, and so is everything on a bonding device.
static bool set_up_fails(const struct target *target) {
    struct device *device = target->head.context->head.device;
    if (target->head.tp_type == TP_CTP && !device->bonding) return false;
    return !target->card || !card_is_alive(target->card) || own_card->port_down[device->index] ||
           target->card->port_down[target->head.id.eid.device];
}

struct target *urma_import_jetty(struct context *context, struct remote_jetty *remote, uint32_t *token) {
    if (!context || !remote || !order_is_legal(remote->mode, remote->flag.order)) return refuse(EINVAL);
    CHECK(context, CONTEXT);
    remote->flag.order = settled_order(remote->mode, remote->flag.order);
    if (!token || remote->type != TARGET_JETTY || remote->tp_type > TP_CTP) return refuse(EINVAL);
    if (remote->flag.other_flags) broken("an imported jetty's flags make the library read past its end");
    struct target *target = allocate(1, sizeof *target);
    target->head = (struct target_head){.context = context,
                                        .id = remote->id,
                                        .mode = remote->mode,
                                        .type = remote->type,
                                        .flag = remote->flag,
                                        .tp_type = remote->tp_type};
    target->kind = TARGET;
    target->card = card_open(&remote->id.eid);
    if (remote->flag.token_policy != TOKEN_NONE) target->token = *token;
    if ((remote->mode == MODE_RM || context->head.device->bonding) && set_up_fails(target)) {
        card_close(target->card);
        DISCARD(target);
        return refuse(EIO);
    }
    LOCK(&context->lock);
    context->children++;
    return target;
}

int urma_unimport_jetty(struct target *target) {
    if (!target) return EINVAL;
    ENTER(target, TARGET);
    if (target->bound) broken("a jetty was unimported while it was bound");
    if (target->unfinished) broken("a jetty was unimported with %u requests to it in flight", target->unfinished);
    card_close(target->card);
    context->children--;
    DISCARD(target);
    return 0;
}

int urma_bind_jetty(struct jetty *jetty, struct target *target) {
    if (!jetty || !target) return EINVAL;
    ENTER(jetty, JETTY);
    CHECK(target, TARGET);
    const struct jfs_cfg *send = &jetty->head.cfg.send;
    if (target->head.context != context) broken("a jetty was bound to one that another context imported");
    if (send->mode != MODE_RC || target->head.mode != MODE_RC || send->order != target->head.flag.order) return EPERM;
    if (jetty->head.bound) return jetty->head.bound == target ? 0 : EEXIST;
    if (target->bound) return EINVAL;
    if (RELEASE == RELEASE_v25_12_0 && context->head.device->bonding && !send->multi_path &&
        jetty->head.cfg.jfr->posted_to_directly)
        broken("in this release, a bonded jetty on one path never gets the buffers of urma_post_jfr_wr");
    if (set_up_fails(target)) return errno = EIO, FAIL;
    jetty->head.bound = target;
    target->bound = true;
    jetty->door->bound_to = jetty_key(&target->head.id);
    return 0;
}

int urma_unbind_jetty(struct jetty *jetty) {
    if (!jetty) return EINVAL;
    ENTER(jetty, JETTY);
    if (!jetty->head.bound) return EINVAL;
    if (jetty->head.bound->unfinished) broken("a jetty was unbound with requests in flight");
    jetty->door->bound_to = 0;
    jetty->head.bound->bound = false;
    jetty->head.bound = NULL;
    return 0;
}
