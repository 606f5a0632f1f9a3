/* Collectives in every form, and communicators. */
#include "checks.h"

#define DESCRIBED(...) ((weftlink_collective){.size = sizeof(weftlink_collective), __VA_ARGS__})

void collectives(void) {
    int32_t in[MAX_RANKS], out[MAX_RANKS], value = rank + 100;
    double greatest = rank;
    OK(weftlink_broadcast(comm, &value, sizeof value, ranks - 1));
    CHECK(value == ranks + 99);
    OK(weftlink_allreduce(comm, &greatest, &greatest, 1, WEFTLINK_F64, WEFTLINK_MAX));
    CHECK(greatest == ranks - 1);
    OK(weftlink_allreduce(comm, NULL, NULL, 0, WEFTLINK_F32, WEFTLINK_SUM));

    for (int i = 0; i < ranks; i++) in[i] = 10 * rank + i;
    OK(weftlink_alltoall(comm, in, out, sizeof *in));
    for (int i = 0; i < ranks; i++) CHECK(out[i] == 10 * i + rank);
    OK(weftlink_reduce_scatter(comm, in, &in[rank], 1, WEFTLINK_I32, WEFTLINK_SUM));
    OK(weftlink_allgather(comm, &in[rank], in, sizeof *in));
    for (int i = 0; i < ranks; i++) CHECK(in[i] == 5 * ranks * (ranks - 1) + ranks * i);
}

void rooted(void) {
    int32_t all[MAX_RANKS], own = rank + 1, got = -1, root = ranks - 1;
    OK(weftlink_gather(comm, &own, rank == root ? all : NULL, sizeof own, root));
    for (int i = 0; rank == root && i < ranks; i++) CHECK(all[i]++ == i + 1);
    OK(weftlink_scatter(comm, rank == root ? all : NULL, &got, sizeof got, root));
    CHECK(got == rank + 2);
    OK(weftlink_reduce(comm, &own, &got, 1, WEFTLINK_I32, WEFTLINK_SUM, root));
    CHECK(got == (rank == root ? ranks * (ranks + 1) / 2 : rank + 2));
    OK(weftlink_scan(comm, &own, &got, 1, WEFTLINK_I32, WEFTLINK_SUM));
    CHECK(got == own * (own + 1) / 2);
    OK(weftlink_exclusive_scan(comm, &own, &got, 1, WEFTLINK_I32, WEFTLINK_SUM));
    CHECK(got == (rank ? rank * own / 2 : 1));
}

/* Three bytes: a number, 10 to the power of its digits, and a spare. Joining them has an order. */
static void join_digits(const void *left, void *right, size_t count, void *calls) {
    const unsigned char *first = left;
    unsigned char *second = right;
    for (size_t i = 0; i < 3 * count; i += 3) {
        second[i] += first[i] * second[i + 1];
        second[i + 1] *= first[i + 1];
    }
    ++*(int *)calls;
}

void operations(void) {
    struct { double value; uint64_t location; } least = {rank == ranks - 1 ? -1 : rank, 100 + rank};
    OK(weftlink_allreduce(comm, &least, &least, 1, WEFTLINK_LOCATED_F64, WEFTLINK_MIN_LOCATION));
    CHECK(least.value == -1 && least.location == 99u + ranks);
    float mean = 2 * rank;
    OK(weftlink_allreduce(comm, &mean, &mean, 1, WEFTLINK_F32, WEFTLINK_AVERAGE));
    CHECK(mean == ranks - 1);

    /* The largest half, whose sum overflows unless it is kept as a float. */
    uint16_t halves[2] = {0x7bff, 0};
    weftlink_collective wide = DESCRIBED(.kind = WEFTLINK_ALLREDUCE, .input = halves, .output = halves, .count = 1,
                                         .data_type = WEFTLINK_F16, .op = WEFTLINK_AVERAGE, .accumulate_in_f32 = 1);
    OK(weftlink_run(comm, &wide));
    CHECK(halves[0] == 0x7bff);
    wide.input = wide.output = (char *)halves + 1;
    BAD(weftlink_run(comm, &wide), "not aligned");

    unsigned char digits[6] = {rank + 1, 10, 0, 1, 10, 0}, expected = 0;
    int calls = 0;
    weftlink_collective join = DESCRIBED(.kind = WEFTLINK_ALLREDUCE, .input = digits, .output = digits, .count = 2,
                                         .user_op = join_digits, .context = &calls, .element_bytes = 3);
    OK(weftlink_run(comm, &join));
    for (int i = 0; i < ranks; i++) expected = 10 * expected + i + 1;
    OK(weftlink_allreduce(comm, &calls, &calls, 1, WEFTLINK_I32, WEFTLINK_SUM));
    CHECK(digits[0] == expected && calls >= ranks - 1);
    join.element_bytes = 0;
    BAD(weftlink_run(comm, &join), "element_bytes");
    BAD(weftlink_run(comm, &DESCRIBED(.kind = 77)), "77 is no weftlink_collective_kind");
    BAD(weftlink_run(comm, &(weftlink_collective){.size = 8}), "collective.size");
}

/* Rank r has r elements, and the blocks lie in the reverse order of their ranks. */
void varying(void) {
    size_t counts[MAX_RANKS], places[MAX_RANKS], mine[MAX_RANKS];
    int64_t all[MAX_RANKS * MAX_RANKS] = {0}, own[MAX_RANKS], turned[MAX_RANKS * MAX_RANKS];
    for (int r = 0; r < ranks; r++) counts[r] = r, places[r] = (ranks - 1 - r) * MAX_RANKS, mine[r] = rank;
    for (int i = 0; i < rank; i++) own[i] = 10 * rank + i;
    weftlink_collective inward = DESCRIBED(.kind = WEFTLINK_GATHER_VARYING, .input = own, .output = all, .count = rank,
                                           .data_type = WEFTLINK_I64, .output_counts = counts,
                                           .output_displacements = places);
    weftlink_collective outward = DESCRIBED(.kind = WEFTLINK_SCATTER_VARYING, .input = all, .output = all + places[rank],
                                            .count = rank, .data_type = WEFTLINK_I64, .input_counts = counts,
                                            .input_displacements = places);
    OK(weftlink_run(comm, &inward));
    OK(weftlink_run(comm, &outward));
    inward.kind = WEFTLINK_ALLGATHER_VARYING;
    inward.input = all + places[rank];
    OK(weftlink_run(comm, &inward));
    for (int r = 0; r < ranks; r++)
        for (int i = 0; i < r; i++) CHECK(all[places[r] + i] == 10 * r + i);

    OK(weftlink_run(comm, &DESCRIBED(.kind = WEFTLINK_ALLTOALL_VARYING, .input = all, .output = turned,
                                     .data_type = WEFTLINK_I64, .input_counts = counts,
                                     .input_displacements = places, .output_counts = mine)));
    for (int i = 0; i < ranks * rank; i++) CHECK(turned[i] == own[i % rank]);
    outward.kind = WEFTLINK_REDUCE_SCATTER_VARYING;
    OK(weftlink_run(comm, &outward));
    for (int i = 0; i < rank; i++) CHECK(all[places[rank] + i] == ranks * own[i]);

    inward.input = all + places[rank] + 1;
    if (rank == 2) BAD(weftlink_run(comm, &inward), "not as in place");
    inward.count = 40;
    BAD(weftlink_run(comm, &inward), "has 40 elements");
    inward.output_counts = NULL;
    BAD(weftlink_run(comm, &inward), "output_counts is NULL");
}

void in_flight(void) {
    enum { COUNT = 100000 };
    int32_t *sums, first = rank;
    weftlink_request requests[3];
    weftlink_persistent *step;
    OK(weftlink_allocate(COUNT * sizeof *sums, (void **)&sums));
    weftlink_collective sum = DESCRIBED(.kind = WEFTLINK_ALLREDUCE, .input = sums, .output = sums, .count = COUNT,
                                        .data_type = WEFTLINK_I32);
    OK(weftlink_persistent_create(comm, &sum, &step));
    for (int turn = 1; turn <= 2; turn++) {
        sums[COUNT - 1] = turn;
        OK(weftlink_persistent_start(step, &requests[0]));
        OK(weftlink_start(comm, &DESCRIBED(.kind = WEFTLINK_BARRIER), &requests[1]));
        OK(weftlink_start(comm, &DESCRIBED(.kind = WEFTLINK_BROADCAST, .output = &first, .count = 4), &requests[2]));
        while (requests[2] != WEFTLINK_REQUEST_DONE) OK(weftlink_test(comm, &requests[2], NULL));
        OK(weftlink_wait_all(comm, requests, 2));
        CHECK(first == 0 && sums[0] == 0 && sums[COUNT - 1] == turn * ranks);
    }
    BAD(weftlink_persistent_start(NULL, &requests[0]), "persistent is NULL");
    OK(weftlink_persistent_free(step));
    OK(weftlink_free(sums));
}

void communicators(void) {
    weftlink_comm *copy, *ringed, *rest, *host, *pair = NULL;
    char name[32];
    OK(weftlink_duplicate(comm, &copy));
    FAILS(weftlink_tuned(copy, 0, "allreduce:rign", &ringed), WEFTLINK_ERROR_SETTING, "rign");
    OK(weftlink_tuned(copy, 1, "allreduce:ring", &ringed));
    OK(weftlink_algorithm(ringed, &DESCRIBED(.kind = WEFTLINK_ALLREDUCE), name, sizeof name));
    CHECK(!strcmp(name, "ring"));
    OK(weftlink_split(comm, rank ? 1 : WEFTLINK_NO_COLOUR, -rank, &rest));
    CHECK(rank ? weftlink_rank(rest) == ranks - 1 - rank && weftlink_size(rest) == ranks - 1 : !rest);
    OK(weftlink_split_by_host(comm, &host));
    CHECK(weftlink_size(host) == ranks);
    BAD(weftlink_subset(comm, (int[]){rank, rank}, 2, &pair), "listed twice");
    if (ranks > 1 && rank < 2) {
        OK(weftlink_subset(comm, (int[]){1, 0}, 2, &pair));
        CHECK(weftlink_rank(pair) == 1 - rank);
        weftlink_request request;
        if (rank == 0) OK(weftlink_start(pair, &DESCRIBED(.kind = WEFTLINK_BARRIER), &request));
        if (rank == 0) OK(weftlink_cancel(pair, &request));
        if (rank == 0) OK(weftlink_send(comm, NULL, 0, 1, 4));
        if (rank == 1) OK(weftlink_recv(comm, NULL, 0, 0, 4, NULL));
        FAILS(weftlink_barrier(pair), rank == 0 ? WEFTLINK_ERROR_CANCELLED : WEFTLINK_ERROR_ABANDONED, "cancelled");
    }
    weftlink_comm *made[] = {copy, ringed, rest, host, pair};
    for (int i = 0; i < 5; i++) OK(weftlink_finish(made[i]));
}
