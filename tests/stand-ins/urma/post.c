// Checks a send request, and copies it into the jetty's queue.
#include "objects.h"

enum { MAX_READ_SGE = 6, MAX_WRITE_IMM_SGE = 12, MAX_WRITE_IMM_INLINE = 192 };

static _Thread_local uint64_t posts;

uint64_t weftlink_stand_in_posts(void) { return posts; }

static uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }

static struct target *choose_target(struct jetty *jetty, const struct send_wr *wr) {
    const struct jfs_cfg *send = &jetty->head.cfg.send;
    bool bonding = jetty->head.context->head.device->bonding;
    if (send->mode == MODE_RC && !jetty->head.bound) broken("an RC jetty was posted to before it was bound");
    // udma ignores the request's target on RC, but the bonding provider reads it.
    struct target *target = send->mode == MODE_RC && !bonding ? jetty->head.bound : wr->target;
    if (!target) broken("a request has no target jetty");
    CHECK(target, TARGET);
    if (target->head.context != jetty->head.context) broken("a request's target was imported by another context");
    if (target->head.mode != send->mode) broken("a request's target was imported in another transport mode");
    if (send->mode == MODE_RC && target != jetty->head.bound) broken("an RC request's target is not the bound one");
    bool ctp = uses_ctp(jetty, target);
    if (!priority_suits(send->priority, ctp ? TP_CTP : TP_RTP))
        broken("priority %u does not suit %s: see priority_info", send->priority, ctp ? "CTP" : "RTP");
    if (bonding && ctp && !memcmp(&target->head.id.eid, &jetty->head.id.eid, sizeof(struct eid)))
        broken("CTP on a bonding device has no loopback");
    return target;
}

static void set_remote(struct context *context, struct request *request, const struct sge *sge) {
    if (!sge || !sge->segment) broken("a request's remote side has no segment");
    CHECK(sge->segment, IMPORTED);
    if (sge->segment->head.context != context) broken("a remote segment was imported by another context");
    const struct descriptor *descriptor = &sge->segment->head.descriptor;
    request->remote_address = sge->address;
    request->token_id = descriptor->token_id;
    request->has_token = descriptor->flag.token_policy != TOKEN_NONE;
    request->token = sge->segment->token;
}

static int set_local(struct jetty *jetty, struct request *request, struct sge_list list) {
    const struct jfs_cfg *send = &jetty->head.cfg.send;
    uint32_t max_sge = send->max_sge, max_inline = send->max_inline;
    if (request->opcode == OP_READ) max_sge = smaller(max_sge, MAX_READ_SGE);
    if (request->opcode == OP_WRITE_IMM) {
        max_sge = smaller(max_sge, MAX_WRITE_IMM_SGE);
        max_inline = smaller(max_inline, MAX_WRITE_IMM_INLINE);
    }
    if (list.count > max_sge) return EINVAL;
    if (list.count && !list.sges) broken("a request's list of buffers is null");
    uint64_t length = 0;
    for (const struct sge *sge = list.sges; sge < list.sges + list.count; length += sge++->length) {
        if (RELEASE == RELEASE_b081 && jetty->head.context->head.device->bonding && !sge->segment)
            broken("this release's bonding provider follows every buffer's segment, even an inline one's");
        if (!sge->length) continue;
        if (!request->flag.is_inline) {
            request->spans[request->span_count++] = local_span(jetty->head.context, sge);
            continue;
        }
        if (length + sge->length > max_inline) return EINVAL;
        memcpy(request->inline_bytes + length, (void *)sge->address, sge->length);
    }
    request->length = length > UINT32_MAX ? UINT32_MAX : (uint32_t)length;
    if (request->flag.is_inline)
        request->spans[request->span_count++] = (struct span){(uint64_t)request->inline_bytes, request->length, {0, 0}};
    return 0;
}

static int set_transfer(struct jetty *jetty, struct request *request, struct sge_list local, struct sge_list remote) {
    struct context *context = jetty->head.context;
    if (context->head.device->bonding && (!local.count || !remote.count)) return EINVAL;
    if (remote.count != 1) broken("a read or write has %u remote buffers, and only the first counts", remote.count);
    set_remote(context, request, remote.sges);
    int status = set_local(jetty, request, local);
    if (!status && remote.sges->length < request->length) broken("a remote buffer is shorter than the local ones");
    return status;
}

// The bonding provider keeps the upper bits for itself.
static uint64_t carried_bits(const struct jetty *jetty, uint64_t immediate) {
    if (!jetty->head.context->head.device->bonding || RELEASE < RELEASE_b081) return immediate;
    return immediate & (RELEASE == RELEASE_b081 ? 0xffff : 0xfffff);
}

static int describe(struct jetty *jetty, struct request *request, const struct send_wr *wr) {
    if (wr->flag.is_inline && (wr->opcode == OP_READ || wr->opcode == OP_CAS || wr->opcode == OP_FADD))
        broken("a read or an atomic cannot be inline");
    switch (wr->opcode) {
    case OP_SEND:
    case OP_SEND_IMM:
        request->immediate = carried_bits(jetty, wr->send.immediate);
        return set_local(jetty, request, wr->send.source);
    case OP_WRITE:
    case OP_WRITE_IMM:
        request->immediate = carried_bits(jetty, wr->rw.immediate);
        return set_transfer(jetty, request, wr->rw.source, wr->rw.destination);
    case OP_READ:
        return set_transfer(jetty, request, wr->rw.destination, wr->rw.source);
    case OP_CAS:
    case OP_FADD:
        if (RELEASE == RELEASE_b081 && jetty->head.context->head.device->bonding) return EINVAL;
        if (!wr->atomic.result) broken("an atomic has no buffer for its result");
        if (wr->atomic.result->length != 4 && wr->atomic.result->length != 8) return EINVAL;
        request->operand = wr->atomic.operand;
        request->swap = wr->atomic.swap;
        set_remote(jetty->head.context, request, wr->atomic.word);
        return set_local(jetty, request, (struct sge_list){wr->atomic.result, 1});
    case OP_WRITE_NOTIFY:
    case OP_SEND_INVALIDATE:
    case OP_NOP:
        fail("opcode %u is not modelled", wr->opcode);
    default:
        return EINVAL;
    }
}

// udma's send queue is a ring of blocks, and a request takes from one to four.
static uint32_t blocks(uint32_t bytes) { return smaller((bytes + 63) / 64, 4); }

static uint32_t blocks_of(const struct request *request) {
    if (request->opcode == OP_CAS || request->opcode == OP_FADD) return 2;
    uint32_t header = request->opcode == OP_WRITE_IMM ? 64 : 48;
    return blocks(header + (request->flag.is_inline ? request->length : 16 * request->span_count));
}

// v25.12.0 leaves inline data out when it sizes the ring, which can therefore fill early.
static bool ring_has_room(struct jetty *jetty, const struct request *request) {
    if (RELEASE > RELEASE_v25_12_0) return true;
    const struct jfs_cfg *send = &jetty->head.cfg.send;
    uint64_t ring = 64, used = request->first_block - request_at(jetty, jetty->freed)->first_block;
    while (ring < send->depth * blocks(80 + 16 * send->max_sge)) ring *= 2;
    return used + blocks_of(request) <= ring;
}

static int post_one(struct jetty *jetty, const struct send_wr *wr) {
    struct context *context = jetty->head.context;
    struct device *device = context->head.device;
    // Before 00cc16f1, udma does not tell a full send queue from a bad request.
    int full = RELEASE < RELEASE_00cc16f1 ? EINVAL : ENOMEM;
    if (jetty->posted - jetty->freed == jetty->head.cfg.send.depth)
        return device->bonding && one_in(context, 2) ? EAGAIN : full;
    if (wr->flag.other_flags || wr->flag.place > PLACE_STRONG) broken("reserved flags are set in a request");
    struct request *request = request_at(jetty, jetty->posted);
    memset(request, 0, offsetof(struct request, spans));
    request->opcode = wr->opcode;
    request->flag = wr->flag;
    request->user = wr->user;
    request->target = choose_target(jetty, wr);
    int status = describe(jetty, request, wr);
    if (status) return status;
    request->first_block = jetty->blocks_posted;
    if (!ring_has_room(jetty, request)) return full;
    jetty->blocks_posted += blocks_of(request);
    jetty->posted++;
    request->target->unfinished++;
    context->unfinished++;
    // A stopped jetty takes requests, and only urma_flush_jetty gives them back.
    if (jetty->state != JETTY_READY) finish(jetty, request, CR_FLUSHED);
    faults_count(device);
    return 0;
}

static int post_all(struct jetty *jetty, struct send_wr *wr, struct send_wr **refused) {
    ENTER(jetty, JETTY);
    int status = 0;
    while (wr && !(status = post_one(jetty, wr))) wr = wr->next;
    // Before 00cc16f1, the bonding provider names its own copy of the request, or none.
    if (status && (RELEASE == RELEASE_00cc16f1 || !context->head.device->bonding)) *refused = wr;
    // Some requests wait, so that their buffers are read late and others can overtake them.
    if (!one_in(context, 4)) advance(context);
    if (context->unfinished) worker_needed();
    return status;
}

int urma_post_jetty_send_wr(struct jetty *jetty, struct send_wr *wr, struct send_wr **refused) {
    if (!jetty || !wr || !refused) return EINVAL;
    posts++;
    return post_all(jetty, wr, refused);
}
