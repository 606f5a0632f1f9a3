// The order in which requests are executed, and that in which they complete.
#include "objects.h"

struct request *request_at(struct jetty *jetty, uint64_t count) {
    return &jetty->requests[count % jetty->head.cfg.send.depth];
}

void finish(struct jetty *jetty, struct request *request, uint32_t status) {
    request->finished = true;
    request->status = status;
    request->target->unfinished--;
    jetty->head.context->unfinished--;
}

void report_next(struct jetty *jetty) {
    const struct request *request = request_at(jetty, jetty->reported++);
    if (request->status == CR_SUCCESS && !request->flag.signalled) return;
    struct entry entry = junk_entry(request->status, jetty->head.id.id);
    entry.send_count = jetty->reported;
    entry.completion.user = request->user;
    entry.completion.length = request->length;
    entry.completion.jetty = jetty;
    jfc_add(jetty->head.cfg.send.jfc, &entry, false);
}

// On RM a strong request waits for earlier relaxed and strong ones, but not for unordered ones.
static bool must_wait(const struct request *request) {
    const struct target *target = request->target;
    return (request->flag.place == PLACE_STRONG && target->behind_ordered) ||
           (request->flag.fence && target->behind_read);
}

static bool sweep(struct jetty *jetty, bool skips) {
    static _Atomic uint64_t sweeps;
    uint64_t this_sweep = ++sweeps;
    bool progressed = false;
    for (uint64_t count = jetty->reported; count < jetty->posted; count++) {
        struct request *request = request_at(jetty, count);
        if (request->finished) continue;
        struct target *target = request->target;
        if (target->sweep != this_sweep) target->behind_ordered = target->behind_read = false;
        target->sweep = this_sweep;
        if (!must_wait(request) && !(skips && one_in(jetty->head.context, 2))) {
            uint32_t moved = request->moved;
            int status = execute(jetty, request);
            progressed |= status != UNFINISHED || request->moved != moved;
            if (status != UNFINISHED) {
                finish(jetty, request, (uint32_t)status);
                if (status != CR_SUCCESS && jetty->head.cfg.send.error_suspend) break;
                continue;
            }
        }
        if (jetty->head.cfg.send.mode == MODE_RC) break;
        target->behind_ordered |= request->flag.place != PLACE_ANY;
        target->behind_read |= request->opcode == OP_READ || request->opcode == OP_CAS || request->opcode == OP_FADD;
    }
    return progressed;
}

// Completions keep the order of posting even on RM: udma frees its queue on that assumption.
static void report(struct jetty *jetty) {
    while (jetty->state == JETTY_READY && jetty->reported < jetty->posted) {
        const struct request *request = request_at(jetty, jetty->reported);
        if (!request->finished) return;
        report_next(jetty);
        if (request->status != CR_SUCCESS && jetty->head.cfg.send.error_suspend) jetty_stop(jetty, JETTY_SUSPENDED);
    }
}

bool advance(struct context *context) {
    bool progressed = false;
    for (struct jetty *jetty = context->jetties; jetty && context->unfinished; jetty = jetty->next) {
        if (jetty->stops_at && jetty->stops_at <= microseconds()) jetty_report_stop(jetty);
        if (jetty->state != JETTY_READY || jetty->reported == jetty->posted) continue;
        if (jetty->head.cfg.send.mode == MODE_RM && jetty->posted - jetty->reported > 1)
            progressed |= sweep(jetty, true);
        progressed |= sweep(jetty, false);
        report(jetty);
    }
    return progressed;
}
