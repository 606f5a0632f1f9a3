// The symbols by which a caller tells this library, and each release, from the others; and calls
// that exist but do nothing here.
#include "objects.h"

const char weftlink_stand_in[] = "a stand-in for liburma, for tests only";

#define NOT_MODELLED(name) \
    void name(void) { fail(#name " is not modelled"); }

#if RELEASE >= RELEASE_v25_12_0
NOT_MODELLED(urma_register_sysfs_dev)
#endif
#if RELEASE >= RELEASE_b081
NOT_MODELLED(urma_alloc_jfc)
#endif
#if RELEASE >= RELEASE_00cc16f1
NOT_MODELLED(urma_get_rjetty)
NOT_MODELLED(urma_put_rjetty)
NOT_MODELLED(urma_get_seg_ctx)
NOT_MODELLED(urma_put_seg_ctx)
#endif
NOT_MODELLED(urma_get_device_by_eid)
NOT_MODELLED(urma_set_context_opt)
NOT_MODELLED(urma_modify_jfc)
NOT_MODELLED(urma_query_jfr)
NOT_MODELLED(urma_advise_jetty)
NOT_MODELLED(urma_unadvise_jetty)
NOT_MODELLED(urma_alloc_token_id)
NOT_MODELLED(urma_free_token_id)
NOT_MODELLED(urma_str_to_eid)

// The stand-in writes no log.
int urma_register_log_func(void *function) { return function ? 0 : EINVAL; }

int urma_unregister_log_func(void) { return 0; }

void urma_log_set_level(int level) { (void)level; }
