/* Resharding. */
#include "checks.h"

enum { ROWS = 5, COLUMNS = 7 };

void resharding(void) {
    size_t shape[] = {ROWS, COLUMNS}, axes[1], elements, starts[2], lengths[2];
    int members[MAX_RANKS], input[ROWS * COLUMNS], output[ROWS * COLUMNS], again[ROWS * COLUMNS];
    weftlink_reshard_placement partial = WEFTLINK_RESHARD_PARTIAL_SUM, split = 1;
    weftlink_reshard_layout from = {sizeof from, 1, axes, &partial, 0, members, 0}, to;
    weftlink_reshard_conversion conversion = {sizeof conversion, 2, shape, WEFTLINK_I32, &from, &to, input, output};
    weftlink_request request;

    axes[0] = from.rank_count = ranks;
    for (int i = 0; i < ranks; i++) members[i] = i;
    to = from, to.placements = &split, to.chunked = 1;
    for (int i = 0; i < ROWS * COLUMNS; i++) input[i] = i * (rank + 1);

    OK(weftlink_reshard_shard(&to, 2, shape, rank, &elements, starts, lengths));
    size_t chunk = (COLUMNS + ranks - 1) / ranks;
    CHECK(starts[0] == 0 && lengths[0] == ROWS && elements == ROWS * lengths[1]);
    CHECK(starts[1] == rank * chunk && (lengths[1] == chunk || starts[1] + lengths[1] == COLUMNS));
    OK(weftlink_reshard(comm, &conversion));
    for (size_t i = 0; i < elements; i++)
        CHECK(output[i] == (int)(i / lengths[1] * COLUMNS + starts[1] + i % lengths[1]) * ranks * (ranks + 1) / 2);
    conversion.output = again;
    OK(weftlink_start_reshard(comm, &conversion, &request));
    OK(weftlink_wait(comm, &request, NULL));
    CHECK(!memcmp(output, again, elements * sizeof *output));
    OK(weftlink_reshard_shard(&to, 2, shape, ranks, &elements, NULL, NULL));
    CHECK(elements == 0);

    conversion.output = input;
    BAD(weftlink_reshard(comm, &conversion), "overlap");
    conversion.output = NULL;
    BAD(weftlink_reshard(comm, &conversion), "the output is NULL");
    conversion.output = output, split = 2;
    BAD(weftlink_reshard(comm, &conversion), "splits dimension 2");
    split = -9;
    BAD(weftlink_start_reshard(comm, &conversion, &request), "-9 is no weftlink_reshard_placement");
    BAD(weftlink_reshard(comm, NULL), "conversion is NULL");

    weftlink_comm *doomed;
    OK(weftlink_duplicate(comm, &doomed));
    split = 1, conversion.to = rank == 0 ? NULL : &to;
    if (rank == 0) BAD(weftlink_reshard(doomed, &conversion), "to is NULL");
    else FAILS(weftlink_reshard(doomed, &conversion), WEFTLINK_ERROR_MISMATCH, "reshard with a bad argument");
    OK(weftlink_finish(doomed));
}
