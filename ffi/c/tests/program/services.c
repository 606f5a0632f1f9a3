/* Remote calls and locks. Each rank is a client of the next one's servers, and the job carries only
 * their addresses. */
#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "checks.h"

enum { ADDRESS_BYTES = 64, LENT = 300000, PATIENCE_MS = 60000 };

static const char *address_of_next(const char *own) {
    static char all[MAX_RANKS][ADDRESS_BYTES];
    OK(weftlink_allgather(comm, own, all, ADDRESS_BYTES));
    return all[next];
}

static void echo(weftlink_rpc_request *request, void *calls) {
    weftlink_rpc_details details = {.size = sizeof details};
    OK(weftlink_rpc_describe(request, &details));
    CHECK(details.client > 0 && details.time_left_ms > 0 && !details.is_cancelled);
    ++*(int *)calls;
    OK(weftlink_rpc_reply(request, details.argument, details.argument_bytes));
}

static void shift(weftlink_rpc_request *request, void *bytes) {
    if (weftlink_rpc_pull(request, 1, bytes, LENT - 1) || weftlink_rpc_push(request, 0, bytes, LENT - 1)) {
        OK(weftlink_rpc_fail(request, weftlink_last_error()));
    } else {
        OK(weftlink_rpc_reply(request, NULL, 0));
    }
}

/* It answers each call when the next one comes, and itself at once if it has an argument. */
static void later(weftlink_rpc_request *request, void *context) {
    weftlink_rpc_request **earlier = context;
    weftlink_rpc_details details = {.size = sizeof details};
    OK(weftlink_rpc_describe(request, &details));
    if (*earlier) OK(weftlink_rpc_reply(*earlier, "late", 5));
    *earlier = details.argument_bytes ? NULL : request;
    if (!*earlier) OK(weftlink_rpc_reply(request, NULL, 0));
}

static void use_server(weftlink_rpc_client *client) {
    static unsigned char input[LENT], output[LENT];
    char reply[8];
    weftlink_rpc_outcome outcome = {.size = sizeof outcome, .reply = reply, .capacity = sizeof reply};
    weftlink_rpc_invocation call = {.size = sizeof call, .method = "echo", .argument = "123456789", .argument_bytes = 8};
    OK(weftlink_rpc_send(client, &call));
    OK(weftlink_rpc_call(client, &call, &outcome));
    CHECK(outcome.reply_bytes == 8 && !memcmp(reply, "12345678", 8));
    call.argument_bytes = 9;
    FAILS(weftlink_rpc_call(client, &call, &outcome), WEFTLINK_ERROR_MESSAGE_TOO_LARGE, "9 bytes");
    CHECK(outcome.may_have_run);
    call.method = "ecco";
    BAD(weftlink_rpc_call(client, &call, &outcome), "no such method");
    CHECK(!outcome.may_have_run);

    for (int index = 0; index < LENT; index++) input[index] = index % 251;
    weftlink_rpc_invocation lending = {sizeof call, "shift", NULL, 0, input, LENT, output, LENT, PATIENCE_MS};
    weftlink_rpc_pending *first, *second;
    OK(weftlink_rpc_start(client, &lending, &first));
    for (int is_done = 0; !is_done;) OK(weftlink_rpc_test(first, &is_done));
    OK(weftlink_rpc_wait(first, NULL));
    CHECK(!memcmp(output, input + 1, LENT - 1));
    BAD(weftlink_rpc_send(client, &lending), "one-way");
    lending.output_bytes = 5;
    FAILS(weftlink_rpc_call(client, &lending, NULL), WEFTLINK_ERROR_HANDLER, "5-byte output");

    weftlink_rpc_invocation waiting = {.size = sizeof waiting, .method = "later"};
    OK(weftlink_rpc_start(client, &waiting, &first));
    OK(weftlink_rpc_start(client, &waiting, &second));
    OK(weftlink_rpc_wait(first, &outcome));
    CHECK(!strcmp(reply, "late"));
    FAILS(weftlink_rpc_cancel(second, &outcome), WEFTLINK_ERROR_CANCELLED, "cancelled");
    call.method = "later";
    OK(weftlink_rpc_call(client, &call, NULL));
}

void remote_calls(void) {
    static unsigned char bytes[LENT];
    int echoes = 0;
    weftlink_rpc_request *earlier = NULL;
    weftlink_rpc_method methods[] = {{sizeof *methods, "echo", echo, &echoes, 0},
                                     {sizeof *methods, "shift", shift, bytes, 1},
                                     {sizeof *methods, "later", later, &earlier, 0},
                                     {sizeof *methods, "none", NULL, NULL, 0}};
    weftlink_rpc_service service = {.size = sizeof service, .methods = methods, .method_count = 4, .workers = 1};
    weftlink_rpc_server *server;
    weftlink_rpc_client *client;
    char own[ADDRESS_BYTES] = {0};
    BAD(weftlink_rpc_server_create(NULL, "127.0.0.1:0", &service, &server), "\"none\" is NULL");
    service.method_count = 3;
    OK(weftlink_rpc_server_create(NULL, "127.0.0.1:0", &service, &server));
    OK(weftlink_rpc_server_address(server, own, sizeof own));
    BAD(weftlink_rpc_client_create(NULL, "127.0.0.1", &client), "host:port");
    OK(weftlink_rpc_client_create(NULL, address_of_next(own), &client));
    use_server(client);
    OK(weftlink_rpc_client_free(client));
    OK(weftlink_barrier(comm));
    OK(weftlink_rpc_server_shutdown(server, PATIENCE_MS));
    CHECK(echoes == 3);
}

static void use_locks(weftlink_lock_client *client) {
    const char *names[] = {"a", "b"};
    weftlink_lock_options options = {.size = sizeof options, .fair = 1, .reentrant_owner = 7, .lease_ms = 600000};
    weftlink_lock_lease *leases[2], *other;
    OK(weftlink_lock_acquire(client, names, 2, &options, leases));
    OK(weftlink_lock_acquire(client, names + 1, 1, &options, &other));
    uint64_t token = weftlink_lock_token(other);
    CHECK(token == weftlink_lock_token(leases[1]) && weftlink_lock_time_left_ms(other) > PATIENCE_MS);
    OK(weftlink_lock_renew(other));
    OK(weftlink_lock_release(&other, 1));
    BAD(weftlink_lock_release(&other, 1), "released already");
    weftlink_lock_options reader = {.size = sizeof reader, .shared = 1, .lease_ms = 1, .timeout_ms = 5};
    FAILS(weftlink_lock_acquire(client, names, 1, &reader, &other), WEFTLINK_ERROR_TIMEOUT, "\"a\"");
    reader.try_only = 1;
    FAILS(weftlink_lock_acquire(client, names, 1, &reader, &other), WEFTLINK_ERROR_BUSY, "\"a\"");
    OK(weftlink_lock_release(leases, 2));
    reader.lease_ms = 1000;
    OK(weftlink_lock_acquire(client, names, 1, &reader, &other));
    OK(weftlink_lock_acquire(client, names, 1, NULL, leases));
    CHECK(weftlink_lock_token(*leases) > token && weftlink_lock_time_left_ms(other) == 0);
    FAILS(weftlink_lock_release(&other, 1), WEFTLINK_ERROR_GONE, "not held");
    OK(weftlink_lock_release(leases, 1));

    weftlink_lock_object *object;
    uint64_t old[2];
    OK(weftlink_lock_object_open(client, "count", 5, &object));
    OK(weftlink_lock_object_compare_swap(object, 5, 9, &old[0]));
    OK(weftlink_lock_object_fetch_add(object, 1, &old[1]));
    CHECK(old[0] == 5 && old[1] == 9);
    OK(weftlink_lock_object_remove(object));
    FAILS(weftlink_lock_object_fetch_add(object, 1, old), WEFTLINK_ERROR_GONE, "no object");
    OK(weftlink_lock_object_free(object));
}

void locks(void) {
    char own[ADDRESS_BYTES] = {0}, state[] = "/tmp/weftlink-locks-XXXXXX";
    weftlink_lock_config config = {.size = sizeof config, .max_lease_ms = 600000};
    weftlink_lock_server *server;
    weftlink_lock_client *client;
    BAD(weftlink_lock_server_create(NULL, "127.0.0.1:0", &config, &server), "state_file is NULL");
    CHECK(close(mkstemp(state)) == 0);
    config.state_file = state;
    OK(weftlink_lock_server_create(NULL, "127.0.0.1:0", &config, &server));
    CHECK(unlink(state) == 0);
    OK(weftlink_lock_server_address(server, own, sizeof own));
    OK(weftlink_lock_client_create(NULL, address_of_next(own), &client));
    use_locks(client);
    OK(weftlink_lock_client_free(client));
    OK(weftlink_barrier(comm));
    OK(weftlink_lock_server_free(server));
}
