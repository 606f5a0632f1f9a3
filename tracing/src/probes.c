/* The shared object that lttng.rs embeds. The build script writes events.h from the catalogue. */

#define LTTNG_UST_TRACEPOINT_CREATE_PROBES
#define LTTNG_UST_TRACEPOINT_DEFINE
#include "events.h"

#include <stddef.h>

#define EXPORTED __attribute__((visibility("default")))

_Static_assert(offsetof(struct lttng_ust_tracepoint, state) == 24 && sizeof(int) == 4 &&
                   sizeof(struct lttng_ust_tracepoint) <= 128,
               "a tracepoint does not fit Sentinel in lttng.rs");

#define ADDRESS(index, name) &lttng_ust_tracepoint_weftlink___##name,
static const struct lttng_ust_tracepoint *const tracepoints[] = {EACH_EVENT(ADDRESS)};

EXPORTED void weftlink_probes_record(unsigned event, const uint64_t *words) {
#define CASE(index, name) case index: lttng_ust_tracepoint(weftlink, name, words); break;
    switch (event) { EACH_EVENT(CASE) }
}

EXPORTED int weftlink_probes_want_any(void) {
    int any = 0;
    for (size_t i = 0; i < sizeof tracepoints / sizeof *tracepoints; i++)
        any |= CMM_LOAD_SHARED(tracepoints[i]->state);
    return any;
}

/* Makes the one entry of the list a call site of the first event. */
EXPORTED void weftlink_probes_watch(struct lttng_ust_tracepoint *const *list) {
    list[0]->struct_size = tracepoints[0]->struct_size;
    list[0]->provider_name = tracepoints[0]->provider_name;
    list[0]->event_name = tracepoints[0]->event_name;
    list[0]->signature = tracepoints[0]->signature;
    lttng_ust_tracepoint_module_register(list, 1);
}

EXPORTED void weftlink_probes_unwatch(struct lttng_ust_tracepoint *const *list) {
    lttng_ust_tracepoint_module_unregister(list);
}
