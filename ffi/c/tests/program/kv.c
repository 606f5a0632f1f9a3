/* Transfers of KV-cache pages. Each rank's agent connects to the next one's, and the job carries only
 * the tickets. */
#include "checks.h"

enum { LAYERS = 2, PAGES = 4, HEAD_BYTES = 16, TOKENS = 3, PATIENCE_MS = 60000 };

/* Both heads of the model, and only its second. */
static unsigned char whole[LAYERS][PAGES][TOKENS][2][HEAD_BYTES];
static unsigned char half[LAYERS][PAGES][TOKENS][HEAD_BYTES];

static weftlink_kv_agent *agent;

static int value(int owner, int layer, int page, int token, int head) {
    return 1 + (owner * 50 + ((layer * PAGES + page) * TOKENS + token) * 2 + head) % 255;
}

static weftlink_kv_event expect(weftlink_kv_event_kind kind, weftlink_result result) {
    weftlink_kv_event event = {.size = sizeof event};
    OK(weftlink_kv_next_event(agent, PATIENCE_MS, &event));
    CHECK(event.kind == kind && event.result == result);
    return event;
}

static weftlink_kv_peer connect_to_next(void) {
    weftlink_options options = {.size = sizeof options, .this_host_only = 1};
    weftlink_kv_ticket own, tickets[MAX_RANKS], damaged = {{0}};
    weftlink_kv_peer peer;
    char backend[16];
    OK(weftlink_kv_agent_create(&options, &agent));
    OK(weftlink_kv_agent_ticket(agent, &own));
    OK(weftlink_allgather(comm, &own, tickets, sizeof own));
    BAD(weftlink_kv_connect(agent, &damaged, &peer), "not the ticket");
    OK(weftlink_kv_connect(agent, &tickets[next], &peer));
    OK(weftlink_kv_backend(agent, peer, backend, sizeof backend));
    const char *named = getenv("WEFTLINK_BACKEND");
    CHECK(!strcmp(backend, ranks == 1 ? "self" : named ? named : "shm"));
    CHECK(expect(WEFTLINK_KV_CONNECTED, WEFTLINK_OK).peer != peer);
    return peer;
}

static void register_pools(weftlink_kv_pool **wholes, weftlink_kv_pool **halves) {
    void *whole_layers[] = {whole[0], whole[1]}, *half_layers[] = {half[0], half[1]};
    weftlink_kv_layout layout = {.size = sizeof layout, .layers = LAYERS, .pages = PAGES, .tokens = TOKENS,
                                 .page_bytes = sizeof whole[0][0], .heads = 2, .order = WEFTLINK_KV_TOKENS_FIRST};
    for (int layer = 0; layer < LAYERS; layer++)
        for (int page = 0; page < PAGES; page++)
            for (int cell = 0; cell < 2 * TOKENS; cell++)
                memset(whole[layer][page][cell / 2][cell % 2], value(rank, layer, page, cell / 2, cell % 2), HEAD_BYTES);
    OK(weftlink_kv_pool_register(agent, "whole", &layout, whole_layers, wholes));
    BAD(weftlink_kv_pool_register(agent, "whole", &layout, whole_layers, halves), "already is a pool");
    layout.page_bytes = sizeof half[0][0], layout.first_head = 1, layout.heads = 1;
    BAD(weftlink_kv_pool_register(agent, "half", &layout, half_layers, halves), "heads 1..2");
    layout.model_heads = 2;
    BAD(weftlink_kv_pool_register(agent, "half", &layout, NULL, halves), "layers is NULL");
    OK(weftlink_kv_pool_register(agent, "half", &layout, half_layers, halves));
}

static void check_page(int layer, int page, int owner, int their_layer, int their_page) {
    for (int token = 0; token < TOKENS; token++)
        CHECK(half[layer][page][token][HEAD_BYTES - 1] == value(owner, their_layer, their_page, token, 1));
}

static void push_and_pull(weftlink_kv_peer peer, weftlink_kv_pool *wholes, weftlink_kv_pool *halves) {
    const uint32_t local[] = {3, 1}, remote[] = {0, 2};
    weftlink_kv_transfer *transfer;
    weftlink_kv_pages pages = {.size = sizeof pages, .pool = wholes, .remote_pool = "half", .local = local,
                               .remote = remote, .count = 2, .tag = 7, .notify = 1, .layer_by_layer = 1};
    size_t layers;
    int done;
    OK(weftlink_kv_push(agent, peer, &pages, &transfer));
    OK(weftlink_kv_release_layers(transfer, 1));
    OK(weftlink_kv_wait_for_layers(transfer, 1));
    OK(weftlink_kv_test(transfer, &done, &layers));
    CHECK(!done && layers == 1);
    BAD(weftlink_kv_release_layers(transfer, 3), "the transfer has 2");
    OK(weftlink_kv_release_layers(transfer, 2));
    OK(weftlink_kv_wait(transfer));
    OK(weftlink_kv_test(transfer, &done, NULL));
    CHECK(done);
    OK(weftlink_kv_transfer_free(transfer));
    weftlink_kv_event event = expect(WEFTLINK_KV_NOTIFIED, WEFTLINK_OK);
    CHECK(event.tag == 7 && event.direction == WEFTLINK_KV_PUSH && !strcmp(event.pool, "half"));
    check_page(0, 0, previous, 0, 3);
    check_page(1, 2, previous, 1, 1);
    CHECK(half[0][1][0][0] == 0);
    OK(weftlink_barrier(comm));

    pages.pool = halves, pages.remote_pool = "whole", pages.layer_by_layer = 0, pages.first_remote_layer = 1;
    BAD(weftlink_kv_pull(agent, peer, &pages, &transfer), "needs pages.layers");
    pages.layers = 1;
    OK(weftlink_kv_pull(agent, peer, &pages, &transfer));
    OK(weftlink_kv_wait(transfer));
    OK(weftlink_kv_transfer_free(transfer));
    check_page(0, 3, next, 1, 0);
    CHECK(expect(WEFTLINK_KV_NOTIFIED, WEFTLINK_OK).direction == WEFTLINK_KV_PULL);
}

static void fails_at_both_ends(weftlink_kv_peer peer, const weftlink_kv_pages *pages, weftlink_result here,
                               weftlink_result there, const char *words) {
    weftlink_kv_transfer *transfer;
    OK(weftlink_barrier(comm));
    OK(weftlink_kv_push(agent, peer, pages, &transfer));
    if (pages->layer_by_layer) OK(weftlink_kv_cancel(transfer));
    FAILS(weftlink_kv_wait(transfer), here, words);
    OK(weftlink_kv_transfer_free(transfer));
    expect(WEFTLINK_KV_NOTIFIED, there);
    CHECK(strstr(weftlink_last_error(), words) != NULL);
}

static void failures(weftlink_kv_peer peer, weftlink_kv_pool *wholes, weftlink_kv_pool *halves) {
    const uint32_t first = 0, beyond = PAGES;
    weftlink_kv_transfer *transfer;
    weftlink_kv_pages pages = {.size = sizeof pages, .pool = wholes, .remote_pool = "half", .local = &beyond,
                               .remote = &beyond, .count = 1, .tag = 8, .notify = 1};
    BAD(weftlink_kv_push(agent, peer, &pages, &transfer), "page 4 is out of range");
    BAD(weftlink_kv_push(agent, 99, &pages, &transfer), "no peer 99");
    BAD(weftlink_kv_wait(transfer), "transfer is NULL");
    pages.local = &first;
    fails_at_both_ends(peer, &pages, WEFTLINK_ERROR_ARGUMENT, WEFTLINK_ERROR_ARGUMENT, "page 4 is out of range");
    pages.remote = &first, pages.layer_by_layer = 1;
    fails_at_both_ends(peer, &pages, WEFTLINK_ERROR_CANCELLED, WEFTLINK_ERROR_ABANDONED, "cancelled");
    pages.layer_by_layer = 0;
    OK(weftlink_kv_revoke(halves, 8));
    fails_at_both_ends(peer, &pages, WEFTLINK_ERROR_ABANDONED, WEFTLINK_ERROR_CANCELLED, "revoked tag 8");
}

void kv_cache(void) {
    weftlink_kv_pool *wholes, *halves;
    weftlink_kv_event event = {.size = sizeof event};
    weftlink_kv_peer peer = connect_to_next();
    register_pools(&wholes, &halves);
    OK(weftlink_kv_next_event(agent, 0, &event));
    CHECK(event.kind == WEFTLINK_KV_NO_EVENT);
    OK(weftlink_barrier(comm));
    push_and_pull(peer, wholes, halves);
    failures(peer, wholes, halves);

    OK(weftlink_barrier(comm));
    OK(weftlink_kv_disconnect(agent, peer));
    for (int end = 0; end < 2; end++) {
        OK(weftlink_kv_next_event(agent, PATIENCE_MS, &event));
        CHECK(event.kind == WEFTLINK_KV_DISCONNECTED && event.result != WEFTLINK_OK);
    }
    OK(weftlink_kv_pool_free(wholes));
    OK(weftlink_kv_agent_free(agent));
    OK(weftlink_kv_pool_free(halves));
}
