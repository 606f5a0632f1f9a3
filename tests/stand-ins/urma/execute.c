// What the two devices and the fabric between them do with one request.
#include "objects.h"

enum {
    // A long transfer goes in steps, so that it can be cut short.
    STEP = 256 << 10,
    // udma has four timeouts, from this to a minute. Tests should not wait for the longer ones.
    SHORTEST_TIMEOUT_US = 128000,
    LONGEST_TIMEOUT_US = 200000,
    RNR_DELAY_US = 1000,
    RNR_ENDLESS = 7,
};

static int retry(struct request *request, bool rnr, uint64_t patience, int status) {
    uint64_t now = microseconds();
    if (!request->deadline || request->deadline_is_rnr != rnr) request->deadline = now + patience;
    request->deadline_is_rnr = rnr;
    return now >= request->deadline ? status : UNFINISHED;
}

static int no_answer(const struct jetty *jetty, struct request *request) {
    uint64_t timeout = jetty->head.cfg.send.err_timeout < 8 ? SHORTEST_TIMEOUT_US : LONGEST_TIMEOUT_US;
    return retry(request, false, timeout, CR_ACK_TIMEOUT);
}

static int not_ready(const struct jetty *jetty, struct request *request) {
    unsigned retries = jetty->head.cfg.send.rnr_retry;
    return retry(request, true, retries == RNR_ENDLESS ? UINT64_MAX / 2 : retries * RNR_DELAY_US, CR_RNR_EXCEEDED);
}

static bool is_send(const struct request *request) {
    return request->opcode == OP_SEND || request->opcode == OP_SEND_IMM;
}

static int check_locally(const struct jetty *jetty, const struct request *request) {
    uint32_t max_send = uses_ctp(jetty, request->target) ? MAX_CTP_SEND : MAX_SEND;
    if (request->length > (is_send(request) ? max_send : MAX_TRANSFER)) return CR_LOCAL_LENGTH;
    for (const struct span *span = request->spans; span < request->spans + request->span_count; span++)
        if (span->grant.serial && own_card->grants[span->grant.index].serial != span->grant.serial)
            return CR_LOCAL_ACCESS;
    return CR_SUCCESS;
}

// Gives the target's jetty, if it would answer this one.
static struct reference find_door(const struct jetty *jetty, const struct target *target) {
    uint32_t index = target->head.id.id;
    if (index >= MAX_JETTIES) return (struct reference){0, 0};
    struct door *door = &target->card->doors[index];
    uint32_t serial = door->serial;
    const struct jfs_cfg *send = &jetty->head.cfg.send;
    bool answers = serial > SERIAL_OUT_OF_SERVICE && door->device == target->head.id.eid.device &&
                   door->mode == send->mode &&
                   (send->mode == MODE_RM || door->bound_to == jetty_key(&jetty->head.id)) &&
                   (!jetty->head.context->head.device->bonding || door->multi_path == send->multi_path) &&
                   target->card->inboxes[door->inbox].serial > SERIAL_OUT_OF_SERVICE;
    return (struct reference){index, answers ? serial : 0};
}

// Gives the target's segment, if it allows the request.
static struct reference find_grant(const struct request *request, uint32_t access) {
    uint32_t index = request->token_id >> TOKEN_ID_SHIFT;
    if (index >= MAX_SEGMENTS) return (struct reference){0, 0};
    struct grant *grant = &request->target->card->grants[index];
    uint32_t serial = grant->serial;
    uint64_t offset = request->remote_address - grant->address;
    bool allows = serial > SERIAL_OUT_OF_SERVICE && grant->device == request->target->head.id.eid.device &&
                  grant->access & access &&
                  (!grant->has_token || (request->has_token && request->token == grant->token)) &&
                  offset <= grant->length && request->length <= grant->length - offset;
    return (struct reference){index, allows ? serial : 0};
}

// Copies between a peer's span, and the request's own buffers from `offset` on.
static enum copy_result copy(struct request *request, struct visit *visit, struct reference door, struct span remote,
                             uint32_t offset) {
    for (const struct span *local = request->spans; remote.length; local++) {
        if (offset >= local->length) {
            offset -= local->length;
            continue;
        }
        uint32_t length = local->length - offset < remote.length ? local->length - offset : remote.length;
        enum copy_result result =
            visit_copy(request->target->card, visit, door, remote.grant, request->opcode != OP_READ,
                       (char *)local->address + offset, remote.address, length);
        if (result != COPIED) return result;
        remote.address += length;
        remote.length -= length;
        offset = 0;
    }
    return COPIED;
}

// Gives the status that the receiver sees.
static uint32_t fill(struct request *request, struct visit *visit, struct reference door,
                     const struct receive *receive) {
    uint32_t offset = 0;
    for (uint32_t i = 0; i < receive->span_count && offset < request->length; i++) {
        struct span span = receive->spans[i];
        if (span.length > request->length - offset) span.length = request->length - offset;
        enum copy_result result = copy(request, visit, door, span, offset);
        if (result != COPIED) return result == COPY_REFUSED ? CR_LOCAL_ACCESS : CR_FLUSHED;
        offset += span.length;
    }
    return offset == request->length ? CR_SUCCESS : CR_LOCAL_LENGTH;
}

// Uses up one of the target's receives, for a send or for the immediate of a write.
static int deliver(struct jetty *jetty, struct request *request, struct visit *visit, struct reference door) {
    struct target *target = request->target;
    struct card *card = target->card;
    struct inbox *inbox = &card->inboxes[card->doors[door.index].inbox];
    if (!visit_door_is_open(card, door)) return no_answer(jetty, request);
    if (inbox->has_token && (target->head.flag.token_policy == TOKEN_NONE || target->token != inbox->token))
        return CR_REMOTE_ACCESS;
    struct receive *receive = inbox_take(inbox);
    if (!receive) return not_ready(jetty, request);
    uint32_t status = receive->status = is_send(request) ? fill(request, visit, door, receive) : CR_SUCCESS;
    receive->opcode = request->opcode == OP_SEND       ? GOT_SEND
                      : request->opcode == OP_SEND_IMM ? GOT_SEND_IMM
                                                       : GOT_WRITE_IMM;
    receive->length = request->length;
    receive->jetty = door.index;
    receive->solicited = request->flag.solicited;
    receive->immediate = request->immediate;
    receive->sender = jetty->head.id;
    inbox_deliver(card, inbox, receive);
    if (status == CR_FLUSHED) return no_answer(jetty, request);
    return status == CR_SUCCESS ? CR_SUCCESS : CR_REMOTE_ACCESS;
}

static int status_of(const struct jetty *jetty, struct request *request, enum copy_result result) {
    return result == COPIED ? CR_SUCCESS : result == COPY_REFUSED ? CR_REMOTE_ACCESS : no_answer(jetty, request);
}

// The request names a segment and no jetty, so it works whatever became of the target's jetty.
static int transfer(struct jetty *jetty, struct request *request, struct visit *visit) {
    struct reference grant = find_grant(request, request->opcode == OP_READ ? ACCESS_READ : ACCESS_WRITE);
    if (!grant.serial) return CR_REMOTE_ACCESS;
    uint32_t left = request->length - request->moved, length = left < STEP ? left : STEP;
    // On RM the end of a buffer may be placed before its start.
    uint32_t offset = jetty->head.cfg.send.mode == MODE_RM ? left - length : request->moved;
    struct span remote = {request->remote_address + offset, length, grant};
    int status = status_of(jetty, request, copy(request, visit, (struct reference){0, 0}, remote, offset));
    if (status != CR_SUCCESS) return status;
    if (length) request->deadline = 0;
    request->moved += length;
    return request->moved == request->length ? CR_SUCCESS : UNFINISHED;
}

// Atomic with other requests, and not with the target's processor.
static int update_word(struct jetty *jetty, struct request *request, struct visit *visit) {
    struct card *card = request->target->card;
    struct reference grant = find_grant(request, ACCESS_ATOMIC), no_door = {0, 0};
    if (!grant.serial) return CR_REMOTE_ACCESS;
    if (request->remote_address % request->length) return CR_REMOTE_UNSUPPORTED;
    if (!atomic_unit_take(card)) return UNFINISHED;
    uint64_t old = 0;
    enum copy_result result =
        visit_copy(card, visit, no_door, grant, false, &old, request->remote_address, request->length);
    uint64_t new = request->opcode == OP_FADD ? old + request->operand : request->swap;
    if (result == COPIED && (request->opcode == OP_FADD || !memcmp(&old, &request->operand, request->length)))
        result = visit_copy(card, visit, no_door, grant, true, &new, request->remote_address, request->length);
    card->atomic_unit = 0;
    if (result == COPIED) memcpy((void *)request->spans[0].address, &old, request->length);
    return status_of(jetty, request, result);
}

int execute(struct jetty *jetty, struct request *request) {
    struct device *device = jetty->head.context->head.device;
    int status = device->next_status ? (int)atomic_exchange(&device->next_status, 0) : CR_SUCCESS;
    if (status == CR_SUCCESS) status = check_locally(jetty, request);
    if (status != CR_SUCCESS) return status;

    struct target *target = request->target;
    struct card *card = target->card;
    if (!card || own_card->port_down[device->index] || card->port_down[target->head.id.eid.device] ||
        !card_is_alive(card))
        return no_answer(jetty, request);
    bool needs_receive = is_send(request) || request->opcode == OP_WRITE_IMM;
    struct reference door = needs_receive ? find_door(jetty, target) : (struct reference){0, 0};
    if (needs_receive && !door.serial) return no_answer(jetty, request);

    struct visit *visit = visit_begin(card, door);
    if (request->opcode == OP_CAS || request->opcode == OP_FADD)
        status = update_word(jetty, request, visit);
    else if (!is_send(request))
        status = transfer(jetty, request, visit);
    if (status == CR_SUCCESS && needs_receive) status = deliver(jetty, request, visit, door);
    visit_end(visit);
    return status;
}
