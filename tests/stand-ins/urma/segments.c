// Registered and imported memory.
#include "objects.h"

#include <sys/mman.h>

static bool access_is_legal(uint32_t access) {
    enum { READ_WRITE = ACCESS_READ | ACCESS_WRITE };
    return access == ACCESS_LOCAL_ONLY || access == ACCESS_READ || access == READ_WRITE ||
           access == (READ_WRITE | ACCESS_ATOMIC);
}

// Pinning fails where nothing is mapped.
static bool is_mapped(uint64_t address, uint64_t length) {
    uint64_t slack = address % (uint64_t)getpagesize();
    return msync((void *)(address - slack), length + slack, MS_ASYNC) == 0;
}

struct segment *urma_register_seg(struct context *context, struct segment_cfg *cfg) {
    static _Atomic uint32_t cursor;
    if (!context || !cfg || !cfg->address || !cfg->length || !access_is_legal(cfg->flag.access) ||
        cfg->flag.token_policy > TOKEN_PLAIN || cfg->flag.own_token_id != (cfg->token_id != NULL))
        return refuse(EINVAL);
    CHECK(context, CONTEXT);
    if (cfg->address % PAGE || cfg->length % PAGE)
        broken("a segment must be whole pages, not %#lx bytes at %#lx", cfg->length, cfg->address);
    if (cfg->flag.other_flags) broken("reserved flags are set in a segment's configuration");
    if (!is_mapped(cfg->address, cfg->length)) return refuse(EFAULT);
    int index = CLAIM(own_card->grants, &cursor);
    if (index < 0) return refuse(ENOMEM);

    struct grant *grant = &own_card->grants[index];
    grant->device = context->head.device->index;
    grant->access = cfg->flag.access;
    grant->token = cfg->token;
    grant->has_token = cfg->flag.token_policy != TOKEN_NONE;
    grant->address = cfg->address;
    grant->length = cfg->length;
    struct segment *segment = allocate(1, sizeof *segment);
    segment->head.descriptor = (struct descriptor){
        card_eid(grant->device), 0, cfg->address, cfg->length, cfg->flag, (uint32_t)index << TOKEN_ID_SHIFT};
    segment->head.user = cfg->user;
    segment->head.context = context;
    segment->kind = REGISTERED;
    segment->grant = (struct reference){(uint32_t)index, grant->serial = new_serial()};
    LOCK(&context->lock);
    context->children++;
    return segment;
}

int urma_unregister_seg(struct segment *segment) {
    if (!segment) return EINVAL;
    ENTER(segment, REGISTERED);
    if (segment->head.descriptor.flag.access != ACCESS_LOCAL_ONLY &&
        atomic_exchange(&context->head.device->refuses_to_unregister, false))
        return FAIL;
    _Atomic uint32_t *serial = &own_card->grants[segment->grant.index].serial;
    withdraw(serial);
    *serial = SERIAL_FREE;
    context->children--;
    DISCARD(segment);
    return 0;
}

static bool owner_knows(const struct descriptor *descriptor) {
    struct card *card = card_open(&descriptor->eid);
    uint32_t index = descriptor->token_id >> TOKEN_ID_SHIFT;
    bool knows =
        card && card_is_alive(card) && index < MAX_SEGMENTS && card->grants[index].serial > SERIAL_OUT_OF_SERVICE;
    card_close(card);
    return knows;
}

// udma asks the owner nothing, so a wrong descriptor shows on use. The bonding provider does ask.
struct segment *urma_import_seg(struct context *context, struct descriptor *descriptor, uint32_t *token,
                                uint64_t map_at, uint32_t flag) {
    enum { MAPPED = 1 << 7 };
    if (!context || !descriptor) return refuse(EINVAL);
    CHECK(context, CONTEXT);
    unsigned policy = descriptor->flag.token_policy;
    if (policy > TOKEN_PLAIN || (policy != TOKEN_NONE && !token)) return refuse(EINVAL);
    if (map_at || flag & MAPPED) broken("udma maps no imported segment");
    if (descriptor->flag.other_flags) broken("an imported descriptor's flags make the library read past its end");
    if (context->head.device->bonding && !owner_knows(descriptor)) return refuse(EIO);
    struct segment *segment = allocate(1, sizeof *segment);
    segment->head.descriptor = *descriptor;
    segment->head.context = context;
    segment->kind = IMPORTED;
    if (policy != TOKEN_NONE) segment->token = *token;
    LOCK(&context->lock);
    context->children++;
    return segment;
}

int urma_unimport_seg(struct segment *segment) {
    if (!segment) return EINVAL;
    ENTER(segment, IMPORTED);
    context->children--;
    DISCARD(segment);
    return 0;
}

struct span local_span(struct context *context, const struct sge *sge) {
    if (!sge->segment) broken("a local buffer has no segment");
    CHECK(sge->segment, REGISTERED);
    if (sge->segment->head.context != context) broken("a local buffer's segment belongs to another context");
    const struct descriptor *whole = &sge->segment->head.descriptor;
    uint64_t offset = sge->address - whole->address;
    if (offset > whole->length || sge->length > whole->length - offset) broken("a local buffer is outside its segment");
    return (struct span){sge->address, sge->length, sge->segment->grant};
}
