/* Starts further jobs through the first, from an allgather and from an id. */
#include "checks.h"

static int through_comm(const void *mine, void *all, size_t bytes, void *context) {
    return weftlink_allgather(context, mine, all, bytes);
}

static int failing(const void *mine, void *all, size_t bytes, void *context) {
    (void)mine, (void)all, (void)bytes, (void)context;
    return 42;
}

static void start_and_check(const weftlink_options *options) {
    weftlink_comm *other;
    OK(weftlink_init_with(options, &other));
    CHECK(weftlink_rank(other) == options->rank && weftlink_size(other) == ranks);
    int32_t mine = 1 << options->rank, sum;
    OK(weftlink_allreduce(other, &mine, &sum, 1, WEFTLINK_I32, WEFTLINK_SUM));
    CHECK(sum == (1 << ranks) - 1);
    OK(weftlink_finish(other));
}

void embedding(void) {
    weftlink_comm *none;
    weftlink_options options = {.size = sizeof options, .rank = rank, .ranks = ranks, .context = comm};
    BAD(weftlink_init_with(&options, &none), "need an id or an allgather");
    options.allgather = failing;
    FAILS(weftlink_init_with(&options, &none), WEFTLINK_ERROR_START_UP, "returned 42");
    CHECK(none == NULL);
    options.allgather = through_comm;
    start_and_check(&options);

    weftlink_job_id id;
    memset(&id, 0x5a, sizeof id);
    options.id = &id;
    BAD(weftlink_init_with(&options, &none), "both");
    options.allgather = NULL;
    BAD(weftlink_init_with(&options, &none), "id is not valid");
    BAD(weftlink_make_id(NULL, NULL), "id is NULL");

    /* Its maker is the new job's rank 0. */
    options.this_host_only = options.public_channel = 1;
    if (rank == ranks - 1) OK(weftlink_make_id(&options, &id));
    OK(weftlink_broadcast(comm, &id, sizeof id, ranks - 1));
    options.rank = ranks;
    BAD(weftlink_init_with(&options, &none), "there is no rank");
    options.rank = ranks - 1 - rank;
    start_and_check(&options);
}
