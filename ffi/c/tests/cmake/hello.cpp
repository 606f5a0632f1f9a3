#include <weftlink.h>

int main() {
    weftlink_comm *world;
    if (weftlink_init(&world) != WEFTLINK_OK) return 1;
    int32_t ranks = 1;
    weftlink_collective sum{};
    sum.size = sizeof sum;
    sum.kind = WEFTLINK_ALLREDUCE;
    sum.input = sum.output = &ranks;
    sum.count = 1;
    sum.data_type = WEFTLINK_I32;
    bool is_right = weftlink_run(world, &sum) == WEFTLINK_OK && ranks == weftlink_size(world);
    return weftlink_finish(world) == WEFTLINK_OK && is_right ? 0 : 1;
}
