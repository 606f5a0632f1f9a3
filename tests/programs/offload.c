/* An offloaded sum through the C API: offload HOST:PORT */
#include <stdio.h>
#include <weftlink.h>

#define CHECK(condition) \
    if (!(condition)) return fprintf(stderr, "line %d: %s\n", __LINE__, weftlink_last_error()), 1

int main(int count, char **arguments) {
    weftlink_comm *world, *offloaded;
    CHECK(count == 2 && weftlink_init(&world) == WEFTLINK_OK);
    CHECK(weftlink_offload(world, NULL, NULL, &offloaded) == WEFTLINK_ERROR_ARGUMENT && offloaded == NULL);
    CHECK(weftlink_offload(world, arguments[1], NULL, &offloaded) == WEFTLINK_OK);
    int sum = weftlink_rank(world) + 1, ranks = weftlink_size(world);
    CHECK(weftlink_allreduce(offloaded, &sum, &sum, 1, WEFTLINK_I32, WEFTLINK_SUM) == WEFTLINK_OK);
    CHECK(sum == ranks * (ranks + 1) / 2);
    CHECK(weftlink_finish(offloaded) == WEFTLINK_OK && weftlink_finish(world) == WEFTLINK_OK);
    return 0;
}
